"""What a run notes about itself in run.json, and the W&B run that this ties it to."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from cfg_policy.files import write_json
from cfg_policy.policy.policy import Policy
from cfg_policy.settings import RunSettings, WandbSettings, validated
from cfg_policy.tracking.runs import comparable
from cfg_policy.tracking.tracker import Tracker
from cfg_policy.training.folder import RunFolder
from cfg_policy.training.recipes import as_plain


@dataclass
class Record:
    wandb_id: str | None = None
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    sent_step: int = 0
    data_fingerprint: str | None = None
    training_seconds: float | None = None

    @classmethod
    def of(cls, folder: RunFolder) -> "Record":
        return validated(cls, folder.read(folder.record) or {}, str(folder.record))

    def write(self, folder: RunFolder) -> None:
        write_json(folder.record, asdict(self))

    def beside(self, settings: WandbSettings) -> WandbSettings:
        """In the same project and group, unless the settings say otherwise."""
        names = "project", "entity", "group"
        return replace(settings, **{name: getattr(settings, name) or getattr(self, name) for name in names})


@contextmanager
def tracked(
    folder: RunFolder,
    settings: RunSettings,
    policy: Policy,
    job: str,
    name: str,
    first_step: int,
    more: dict[str, Any],
) -> Iterator[tuple[Tracker, Record]]:
    """The run's tracker. When the work is done, the policy and the results go to W&B."""
    record, plain = Record.of(folder), as_plain(settings)
    record.data_fingerprint = policy.demonstrated.fingerprint
    # Runs that differ only in their seed share a group.
    alike = hashlib.sha256(json.dumps(comparable(plain | more), sort_keys=True).encode()).hexdigest()[:6]
    record.group = record.group or os.environ.get("WANDB_RUN_GROUP") or f"{name}-{alike}"
    config = plain | more | {"data_fingerprint": record.data_fingerprint}
    with Tracker(folder.path, record.beside(settings.wandb), job, config, record.wandb_id) as tracker:
        tracker.sent_step = record.sent_step = max(
            record.sent_step, tracker.keep_metrics(folder.metrics, first_step)
        )
        if (run := tracker.run) is not None and not run.disabled:
            record = replace(
                record, wandb_id=run.id, project=run.project, entity=run.entity or None, group=run.group
            )
        record.write(folder)
        yield tracker, record
        record.write(folder)
        size = sum(weight.numel() for weight in policy.network.parameters())
        tracker.summarise({"train/seconds": record.training_seconds, "policy/parameters": size})
        files = [folder.config, folder.record, folder.metrics, folder.results, folder.sweep, folder.offline]
        tracker.log_policy(folder.policy, record.data_fingerprint, files)


@contextmanager
def tracked_evaluation(
    folder: RunFolder, settings: WandbSettings, config: dict[str, Any]
) -> Iterator[Tracker]:
    """A W&B run of its own, beside the one that trained the policy."""
    record = Record.of(folder)
    named = replace(record.beside(settings), name=settings.name or f"{folder.path.resolve().name}-eval")
    with Tracker(folder.path, named, "eval", config | {"trained_by": record.wandb_id}) as tracker:
        tracker.use_policy(record.wandb_id)
        yield tracker
