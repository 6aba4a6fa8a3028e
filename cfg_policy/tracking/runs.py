"""Finished runs, read back from a folder, a file of `eval --json` or W&B."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from cfg_policy.errors import CfgPolicyError
from cfg_policy.evaluation.results import guidance_label
from cfg_policy.files import POLICY_FILE, RUN_FILES
from cfg_policy.spec import flatten

INCIDENTAL = re.compile(
    r"(improve\.)?seed|out|trained_by|wandb\..*|trainer\.(log|checkpoint)_every|evaluation\.(parallel|workers|videos|trace|extent)"
)


def comparable(settings: dict[str, Any]) -> dict[str, Any]:
    """Flat, with the command line's names, and without what cannot change a result other than by chance."""
    flat = {key.replace("/", "."): value for key, value in flatten(settings).items()}
    # Each seed of `improve` has rollouts of its own, and starts from a run of its own.
    own = ("demos", "init") if "improve" in settings else ()
    return {key: value for key, value in flat.items() if not INCIDENTAL.fullmatch(key) and key not in own}


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """A line that a crash tore is passed over."""
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            rows.append(json.loads(line))
    return rows


@dataclass
class StoredRun:
    name: str
    settings: dict[str, Any]
    result: dict[str, Any] | None  # as `eval --json` has it
    sweep: list[dict[str, Any]] = field(default_factory=list)
    metrics: list[dict[str, float]] = field(default_factory=list)
    seed: int | None = None  # of training
    seconds: float | None = None
    offline_error: float | None = None
    policy: Path | None = None


def read_runs(name: str, scratch: Path) -> list[StoredRun]:
    """One run or, from a file of results, one per guidance value. Downloads go under `scratch`."""
    path = Path(name).expanduser()
    if not path.exists() and not re.fullmatch(r"[\w.-]+/[\w. -]+/(runs/)?[\w-]+", name):
        raise CfgPolicyError(
            f"{name} is neither a run's folder, a file of results, nor entity/project/id in W&B."
        )
    path = path if path.exists() else _download(name, scratch)
    try:
        if path.is_dir():
            return [read_folder(name, path)]
        results = json.loads(path.read_bytes())
        labels = [guidance_label(result["guidance"]) for result in results]
        if not results or not all("per_episode" in result for result in results):
            raise ValueError("it holds no rollouts")
    except (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise CfgPolicyError(f"Cannot read {name} as a run or its results: {error}") from error
    return [
        StoredRun(name, {"guidance": label}, result) for label, result in zip(labels, results, strict=True)
    ]


def read_folder(name: str, path: Path) -> StoredRun:
    def content(file: str, default: Any) -> Any:
        return json.loads((path / file).read_bytes()) if (path / file).exists() else default

    config, record = yaml.safe_load((path / "config.yaml").read_bytes()), content("run.json", {})
    if history := content("improve.json", None):
        config |= {"improve": history["settings"], "source": history["source_settings"]}
    elif fingerprint := record.get("data_fingerprint"):  # the same data may lie at different paths
        config["demos"] = fingerprint
    replays = content("offline.json", [])
    return StoredRun(
        name,
        comparable(config),
        content("results.json", [None])[0],
        content("sweep.json", []),
        read_metrics(path / "metrics.jsonl"),
        config["seed"],
        record.get("training_seconds"),
        replays[0]["errors"]["policy"]["overall"] if replays else None,
        path / POLICY_FILE if (path / POLICY_FILE).exists() else None,
    )


def _download(name: str, scratch: Path) -> Path:
    import wandb

    root = scratch / str(len(list(scratch.iterdir())))
    missing = f"{name} is not a folder here, and"
    try:
        if not wandb.login(prompt=False, verify=False):
            raise CfgPolicyError(f"{missing} to read it from W&B you must run 'wandb login'.")
        run = wandb.Api(timeout=30).run(name)
        for file in run.files():
            if re.fullmatch(rf"{RUN_FILES}/\w+\.\w+", file.name):
                file.download(str(root))
        for artifact in [artifact for artifact in run.logged_artifacts() if artifact.type == "model"][-1:]:
            artifact.get_entry(POLICY_FILE).download(str(root / RUN_FILES))
    except wandb.Error as error:
        raise CfgPolicyError(f"{missing} W&B does not give it: {error}") from error
    if not (root / RUN_FILES / "config.yaml").exists():
        raise CfgPolicyError(f"The W&B run {name} has no files of a finished train or improve run.")
    return root / RUN_FILES
