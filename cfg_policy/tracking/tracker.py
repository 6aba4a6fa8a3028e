"""Sends a run's figures to a plain file and to W&B. Nothing that W&B does may cost the work."""

import json
import os
import shlex
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self

import wandb

from cfg_policy.evaluation.offline_report import OfflineReport
from cfg_policy.evaluation.results import Result, guidance_label
from cfg_policy.files import RUN_FILES, atomic
from cfg_policy.log import log
from cfg_policy.settings import WandbSettings
from cfg_policy.spec import flatten
from cfg_policy.tracking.runs import read_metrics

CONNECT_SECONDS, UPLOAD_SECONDS = 15, 300
Arguments = ParamSpec("Arguments")


def harmless(
    method: Callable[Concatenate["Tracker", wandb.Run, Arguments], None],
) -> Callable[Concatenate["Tracker", Arguments], None]:
    """The method gets the W&B run, if there is one. What it raises becomes a warning."""

    @wraps(method)
    def guarded(self: "Tracker", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        try:
            if self.run is not None:
                method(self, self.run, *args, **kwargs)
        except Exception as error:  # W&B, its service process and the disk each have exceptions of their own
            self.warn(error)

    return guarded


class Tracker:
    """A context manager. With `continues`, it goes on in the W&B run of that id."""

    def __init__(
        self,
        folder: Path,
        settings: WandbSettings,
        job: str,
        config: dict[str, Any],
        continues: str | None = None,
    ) -> None:
        self.metrics: Path | None = None
        self.offset = 0  # added to each step
        self.sent_step = 0  # W&B has the training rows up to here, from a sitting that was cut short
        self.warned = False
        self.run: wandb.Run | None = None
        try:
            self.run = _start_wandb(folder, settings, job, flatten(config), continues)
            self.run.define_metric("*", step_metric="step")
        except Exception as error:  # as in `harmless`
            self.warn(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        self._finish(failure is not None)

    def warn(self, error: Exception) -> None:
        if not self.warned:
            log.warning(f"Warning: W&B failed, and the work goes on without it: {error}")
        self.warned = True

    def keep_metrics(self, path: Path, last_step: int) -> int:
        """Write rows to `path` too. Those after `last_step` were lost work, and go. Gives their end."""
        self.metrics = path
        rows = read_metrics(path)
        # The figures that end a run are made again, whether or not it trains further.
        kept = [
            row for row in rows if row["step"] <= last_step and row.keys() & {"train/loss", "improve/round"}
        ]
        with atomic(path) as draft:
            draft.write_text("".join(json.dumps(row) + "\n" for row in kept))
        return max((row["step"] for row in rows), default=0)

    def log(self, step: int, values: Mapping[str, float | None]) -> None:
        row = {"step": self.offset + step} | {
            name: value for name, value in values.items() if value is not None
        }
        if self.metrics is not None:
            with self.metrics.open("a") as file:
                file.write(json.dumps(row) + "\n")
        if row["step"] > self.sent_step or "train/loss" not in row:
            self._send(row)

    def log_result(self, step: int, result: Result) -> None:
        tasks = {f"eval/task/{task}": part.success_rate for task, part in result.by_task.items()}
        self.log(step, {f"eval/{name}": value for name, value in figures(result).items()} | tasks)
        self.summarise({"eval/guidance": guidance_label(result.guidance)})
        self.log_videos(result.videos)

    def log_episodes(self, results: Sequence[Result]) -> None:
        rows = [
            {"guidance": guidance_label(r.guidance)} | e for r in results for e in r.as_dict()["per_episode"]
        ]
        self.log_table("eval/per_episode", rows)

    def log_sweep(self, sweep: Sequence[Result], name: str = "sweep/table") -> None:
        self.log_table(name, [{"guidance": guidance_label(r.guidance)} | figures(r) | r.tried for r in sweep])

    def log_offline(self, step: int, report: OfflineReport) -> None:
        errors = {
            f"offline/error_{name.replace(' ', '_')}": report.overall(e) for name, e in report.errors.items()
        }
        growths = {f"offline/shuffled/{name}": growth for name, growth in report.growth.items()}
        self.log(step, errors | growths | {"offline/leaves_start": report.leaves_start["policy"]})

    @harmless
    def summarise(self, run: wandb.Run, values: Mapping[str, Any]) -> None:
        run.summary.update(dict(values))

    @harmless
    def log_table(self, run: wandb.Run, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        run.log({name: _table(rows)})

    @harmless
    def log_lines(self, run: wandb.Run, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """A chart from rows of the line's name, x and y."""
        line, x, y = rows[0]
        run.log({name: wandb.plot.line(_table(rows), x, y, stroke=line, title=name)})

    @harmless
    def log_picture(self, run: wandb.Run, name: str, path: Path) -> None:
        run.log({name: wandb.Image(str(path))})

    @harmless
    def log_videos(self, run: wandb.Run, paths: Sequence[Path]) -> None:
        if paths:
            run.log({"eval/videos": [wandb.Video(str(path), format="mp4") for path in paths]})

    @harmless
    def log_policy(self, run: wandb.Run, path: Path, fingerprint: str | None, files: Iterable[Path]) -> None:
        """The policy as an artifact, and those small `files` that exist as the run's own."""
        artifact = wandb.Artifact(f"policy-{run.id}", "model", metadata={"data_fingerprint": fingerprint})
        artifact.add_file(str(path))
        run.log_artifact(artifact)
        home = Path(run.dir, RUN_FILES)
        home.mkdir(parents=True, exist_ok=True)
        for file in filter(Path.exists, files):
            run.save(shutil.copy(file, home), base_path=run.dir, policy="end", glob=False)

    @harmless
    def use_policy(self, run: wandb.Run, trained_by: str | None) -> None:
        """Draws the lineage in W&B. Offline, only the config says which run trained the policy."""
        if trained_by and not run.offline and not run.disabled:
            run.use_artifact(f"policy-{trained_by}:latest")

    @harmless
    def _send(self, run: wandb.Run, row: dict[str, Any]) -> None:
        run.log(row)

    @harmless
    def _finish(self, run: wandb.Run, failed: bool) -> None:
        offline, folder = run.settings.mode == "offline", Path(run.settings.sync_dir)
        sittings = sorted(folder.parent.glob(f"offline-run-*-{run.id}*"))
        run.finish(exit_code=int(failed))
        if offline:
            log.info(f"W&B ran offline. To upload the run: wandb sync {shlex.join(map(str, sittings))}")


def figures(result: Result) -> dict[str, float | None]:
    low, high = result.success_interval or (None, None)
    return {
        "episodes": result.episodes,
        "success_rate": result.success_rate,
        "success_low": low,
        "success_high": high,
        "mean_return": result.mean_return,
        "mean_max_reward": result.mean_max_reward,
    }


def _table(rows: Sequence[Mapping[str, Any]]) -> wandb.Table:
    columns: list[str | int] = list(dict.fromkeys(name for row in rows for name in row))
    return wandb.Table(columns, [[row.get(str(name)) for name in columns] for row in rows])


def _start_wandb(
    folder: Path, settings: WandbSettings, job: str, config: dict[str, Any], continues: str | None
) -> wandb.Run:
    def start(mode: Any) -> wandb.Run:
        return wandb.init(
            project=settings.project or os.environ.get("WANDB_PROJECT", "cfg-policy"),
            entity=settings.entity,
            name=settings.name or os.environ.get("WANDB_NAME", folder.resolve().name),
            group=settings.group,
            tags=settings.tags or None,
            job_type=job,
            id=continues,
            resume="allow" if continues else None,
            dir=folder,
            config=config,
            allow_val_change=True,  # a resumed run may have more steps
            mode=mode,
            reinit="create_new",
            settings=wandb.Settings(
                silent=True, console="off", init_timeout=CONNECT_SECONDS, finish_timeout=UPLOAD_SECONDS
            ),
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
