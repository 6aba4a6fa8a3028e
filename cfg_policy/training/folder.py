"""A run's folder: claiming it without harming an earlier run, and resuming in it."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from cfg_policy.errors import CfgPolicyError
from cfg_policy.files import DRAFT, FRAMES_FILE, POLICY_FILE, PathLike, atomic
from cfg_policy.settings import RunSettings, views_of
from cfg_policy.spec import flatten
from cfg_policy.training.recipes import HEADING, HEADING_START, as_plain, load_settings

SHAPES_TRAINING = ("policy", "optimizer", "batch_size", "seed", "record", "data", "validation", "init")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.policy = path / POLICY_FILE
        self.checkpoint = path / "checkpoints" / "last.ckpt"
        self.frames = path / FRAMES_FILE
        self.demos = path / "demos.zarr"
        self.metrics = path / "metrics.jsonl"
        self.results, self.sweep = path / "results.json", path / "sweep.json"
        self.sweep_picture, self.paths_picture = path / "sweep.png", path / "trajectories.png"
        self.offline, self.offline_picture = path / "offline.json", path / "offline.png"
        self.trials, self.record = path / "trials.json", path / "run.json"
        self.history, self.rounds = path / "improve.json", path / "rounds"
        self.rollouts, self.videos = path / "rollouts.zarr", path / "videos"

    @classmethod
    def new(cls, name: str) -> "RunFolder":
        return cls(Path("runs", f"{name}-{datetime.now():%Y%m%d-%H%M%S-%f}"[:-3]))

    @property
    def holds_run(self) -> bool:
        return self.config.is_file() and self.config.read_bytes().startswith(HEADING_START.encode())

    def settings(self) -> RunSettings | None:
        return load_settings(self.config, {}) if self.holds_run else None

    def round(self, number: int) -> "RunFolder":
        return RunFolder(self.rounds / str(number))

    def read(self, file: Path) -> Any:
        """One of its JSON files, or None."""
        try:
            return json.loads(file.read_bytes()) if file.exists() else None
        except ValueError as error:
            raise CfgPolicyError(f"{file} is damaged: {error}") from error

    @contextmanager
    def claim(
        self, settings: RunSettings, resume: bool, overwrite: bool, by_rounds: bool = False
    ) -> Iterator[Callable[..., None]]:
        """Refuses a folder that this run may not use. It changes only once the yielded function is called."""
        from filelock import FileLock, Timeout

        if resume and overwrite:
            raise CfgPolicyError("Ask either to resume or to overwrite, not both.")
        if self.path.is_file():
            raise CfgPolicyError(f"{self.path} is a file. Give a folder for the run.")
        with ExitStack() as stack:
            lock = FileLock(self.path / ".lock", timeout=0)

            def check(must_lock: bool) -> None:
                if not lock.is_locked and (must_lock or self.holds_run):
                    try:
                        stack.enter_context(lock)
                    except Timeout as error:
                        raise CfgPolicyError(
                            f"Another process is using {self.path}. Give this one its own --out."
                        ) from error
                self._check(settings, resume, overwrite, by_rounds)

            def begin(keep_progress: bool) -> None:
                check(must_lock=True)  # again, since preparing the data took time
                self._clear(keep_progress)
                self.write_config(settings)

            check(must_lock=False)
            yield begin

    def _check(self, settings: RunSettings, resume: bool, overwrite: bool, by_rounds: bool) -> None:
        before = self.settings()
        if resume and self.history.exists() and not by_rounds:
            raise CfgPolicyError(f"{self.path} holds an improvement. Resume it with 'cfg-policy improve'.")
        if settings.init and Path(settings.init) in (self.path.resolve(), self.policy.resolve()):
            raise CfgPolicyError(
                f"The run would replace {settings.init}, which it starts from. Choose another --out."
            )
        if taken := [path.name for path in self._new_paths(before, settings, by_rounds) if path.exists()]:
            raise CfgPolicyError(f"{self.path} holds {taken}, which no run made. Choose another folder.")
        if before and resume and (self.history if by_rounds else self.checkpoint).exists():
            _check_same_training(before, settings)
        elif before and not overwrite and (not resume or self.policy.exists() or self.checkpoint.exists()):
            remedy = "It has no checkpoint left: pass" if resume else "Pass --resume to continue it,"
            raise CfgPolicyError(
                f"{self.path} already holds a run. {remedy} --overwrite to replace it, or another --out."
            )
        for path, _ in views_of(settings.demos, settings.data) if overwrite else ():
            if self.history.exists() and Path(path).resolve().is_relative_to(self.rounds.resolve()):
                raise CfgPolicyError(f"Overwriting {self.path} would delete {path}. Choose another folder.")

    def _new_paths(self, before: RunSettings | None, settings: RunSettings, by_rounds: bool) -> list[Path]:
        """What this run will write and the one before it did not, so that a file there is the user's."""
        paths = [] if before else [self.config, *self._outputs()]
        if before and not self.config.read_text("utf-8").startswith(HEADING):  # format 1
            paths += [self.record, self.history, self.trials, self.frames, self.offline, self.offline_picture]
        if by_rounds and not self.history.exists():
            paths.append(self.rounds)
        if settings.records and not (before and before.records):
            paths.append(self.demos)
        return paths

    def _clear(self, keep_progress: bool) -> None:
        """Remove what no longer holds. Demonstrations, W&B's files and the user's own always stay."""
        progress = (self.checkpoint, self.metrics, self.policy, self.record, self.history, self.rounds)
        drafts = [draft for home in (self.path, self.checkpoint.parent) for draft in home.glob(f"{DRAFT}*")]
        for path in [*drafts, *self._outputs()]:
            if not (keep_progress and path in progress):
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    def write_config(self, settings: RunSettings) -> None:
        with atomic(self.config) as draft:
            draft.write_text(HEADING + yaml.safe_dump(as_plain(settings), sort_keys=False), "utf-8")

    def _outputs(self) -> list[Path]:
        figures = [self.metrics, self.results, self.sweep, self.offline, self.trials, self.record]
        pictures = [self.frames, self.sweep_picture, self.paths_picture, self.offline_picture]
        improvement = [self.rounds, self.history] if self.history.exists() else []
        return [
            self.policy,
            self.checkpoint,
            *figures,
            *improvement,
            *pictures,
            *self.videos.glob("seed-*.mp4"),
        ]


def recipe_for(recipe: PathLike | None, out: PathLike | None, resume: bool) -> PathLike | None:
    """A run that is resumed with no recipe follows its own settings."""
    folder = RunFolder(Path(out or "").expanduser())
    return folder.config if recipe is None and resume and out and folder.holds_run else recipe


def _check_same_training(before: RunSettings, after: RunSettings) -> None:
    old, new = flatten(as_plain(before)), flatten(as_plain(after))
    for key in sorted(old.keys() | new.keys()):
        if key.split("/")[0] in SHAPES_TRAINING and old.get(key) != new.get(key):
            name = key.replace("/", ".")
            raise CfgPolicyError(f"Cannot resume: {name} was {old.get(key)}, and is now {new.get(key)}.")
