"""Sends a run's figures to a plain file and to W&B."""

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import wandb

from cfg_policy.evaluation.offline_report import OfflineReport
from cfg_policy.evaluation.results import Result, guidance_label
from cfg_policy.log import log
from cfg_policy.settings import WandbSettings

CONNECT_SECONDS = 15


class Tracker:
    """A context manager. Rows of `metrics` after `first_step` are from a lost attempt, and are dropped."""

    def __init__(
        self, metrics: Path, settings: WandbSettings, config: dict[str, Any], first_step: int
    ) -> None:
        self.metrics = metrics
        if metrics.exists():
            rows = [row for row in metrics.read_text().splitlines(keepends=True) if row.endswith("\n")]
            metrics.write_text("".join(row for row in rows if json.loads(row)["step"] <= first_step))
        self.run = _start_wandb(metrics.parent, settings, config)
        self.run.define_metric("*", step_metric="step")

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        offline, folder = self.run.settings.mode == "offline", self.run.settings.sync_dir
        self.run.finish(exit_code=int(failure is not None))
        if offline:
            log.info(f"W&B ran offline. To upload the run: wandb sync {shlex.quote(folder)}")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        row = {"step": step, **values}
        with self.metrics.open("a") as file:
            file.write(json.dumps(row) + "\n")
        self.run.log(row)

    def log_result(self, step: int, result: Result) -> None:
        self.log(
            step, {f"eval/{name}": value for name, value in _figures(result).items() if value is not None}
        )
        self.run.summary["eval/guidance"] = result.guidance
        if result.videos:
            self.run.log({"eval/videos": [wandb.Video(str(path), format="mp4") for path in result.videos]})

    def log_sweep(self, sweep: Sequence[Result], picture: Path) -> None:
        rows = [[guidance_label(result.guidance), *_figures(result).values()] for result in sweep]
        self.run.log({"sweep/table": wandb.Table(["guidance", *_figures(sweep[0])], rows)})
        self.log_picture("sweep/picture", picture)

    def log_offline(self, step: int, report: OfflineReport, picture: Path) -> None:
        errors = {
            f"offline/error_{name.replace(' ', '_')}": report.overall(e) for name, e in report.errors.items()
        }
        growths = {f"offline/shuffled/{name}": growth for name, growth in report.growth.items() if growth}
        self.log(step, errors | growths | {"offline/leaves_start": report.leaves_start["policy"]})
        self.log_picture("offline/picture", picture)

    def log_picture(self, name: str, path: Path) -> None:
        self.run.log({name: wandb.Image(str(path))})


def _figures(result: Result) -> dict[str, float | None]:
    low, high = result.success_interval or (None, None)
    return {
        "episodes": result.episodes,
        "success_rate": result.success_rate,
        "success_low": low,
        "success_high": high,
        "mean_return": result.mean_return,
        "mean_max_reward": result.mean_max_reward,
    }


def _start_wandb(folder: Path, settings: WandbSettings, config: dict[str, Any]) -> wandb.Run:
    def start(mode: Any) -> wandb.Run:
        return wandb.init(
            project=settings.project or os.environ.get("WANDB_PROJECT", "cfg-policy"),
            entity=settings.entity,
            name=settings.name or os.environ.get("WANDB_NAME", folder.resolve().name),
            dir=folder,
            config=config,
            mode=mode,
            reinit="create_new",
            settings=wandb.Settings(silent=True, console="off", init_timeout=CONNECT_SECONDS),
        )

    # W&B's own setting covers both $WANDB_MODE and the `wandb offline` command.
    mode = settings.mode or os.environ.get("WANDB_MODE") or wandb.setup().settings.mode
    if mode != "online":
        return start(mode)
    try:
        # While another run is open, login only says False.
        logged_in = not wandb.run.offline if wandb.run else wandb.login(prompt=False, verify=False)
        if logged_in:
            run = start("online")
            log.info(f"W&B: {run.url}")
            return run
    except wandb.Error as error:
        log.warning(f"Cannot use W&B online, so the run goes on offline: {error}")
    return start("offline")
