"""A look at what the policy sees and would do, before the robot moves."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cfg_policy.control.controller import Controller, PolicyLike
from cfg_policy.control.history import History
from cfg_policy.control.safety import RangeCheck
from cfg_policy.data.views import open_sets
from cfg_policy.data.windows import Windows
from cfg_policy.errors import CfgPolicyError
from cfg_policy.files import FRAMES_FILE, PathLike, atomic
from cfg_policy.log import log
from cfg_policy.policy.file import policy_path
from cfg_policy.policy.policy import Policy
from cfg_policy.tracking.sheets import plot_frames

FRAMES_KEPT = 6


def save_frames(windows: Windows, path: Path) -> None:
    with atomic(path) as draft:
        np.savez_compressed(draft, *_first_frames(windows))


def _first_frames(windows: Windows) -> list[np.ndarray]:
    """Per camera, what a live frame should resemble: the starts of a few episodes."""
    rows = np.unique(windows.first[np.linspace(0, len(windows.first) - 1, FRAMES_KEPT).astype(int)])
    return [windows.history(item, rows)[:, 0].numpy() for item in windows.spec.inputs if item.is_camera]


def dry_run(
    run: PolicyLike, observation: Any, out: PathLike = "dry-run.png", demos: PathLike | None = None
) -> np.ndarray:
    """Draw live frames beside training frames, check the other inputs, and give the plan (horizon, action).

    The training frames come from the run's folder, or from `demos`.
    """
    policy = run if isinstance(run, Policy) else Policy.load(run)
    controller = Controller(policy, runtime="eager")
    inputs = policy.spec.sensed(controller.control.absent)
    live = History(policy, inputs, None).read(observation)
    if cameras := {item.name: frame[0] for item, frame in zip(inputs, live, strict=True) if item.is_camera}:
        trained = _training_frames(policy, run, demos)
        plot_frames(
            {name: (frame, trained[name]) for name, frame in cameras.items()},
            policy.settings.crop,
            Path(out).expanduser(),
        )
        log.info(f"Compare the views in {out}: each camera, its pose, its colours and the light.")
    RangeCheck(inputs, policy.demonstrated)(live, is_first=True)
    command = controller.act(observation)
    log.info(
        "The first command would be "
        + ", ".join(f"{n} {v:.4g}" for n, v in zip(policy.spec.action_labels, command, strict=True))
    )
    return controller.chunks[0]


def _training_frames(policy: Policy, run: PolicyLike, demos: PathLike | None) -> Mapping[str, np.ndarray]:
    names = [item.name for item in policy.spec.inputs if item.is_camera]
    if demos is not None:
        episodes = open_sets([(str(demos), policy.demonstrated.view)], policy.settings, False)[:FRAMES_KEPT]
        return dict(zip(names, _first_frames(Windows(episodes, policy)), strict=True))
    if isinstance(run, Policy) or not (file := policy_path(run).with_name(FRAMES_FILE)).is_file():
        raise CfgPolicyError(
            f"There is no {FRAMES_FILE} beside this policy. Give the run's folder, or demos=PATH."
        )
    with np.load(file) as stored:
        return dict(zip(names, stored.values(), strict=True))
