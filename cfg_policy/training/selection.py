"""Chooses a policy's controller defaults by rollouts: first the guidance, then one setting at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from cfg_policy.control.timeline import Timeline
from cfg_policy.errors import CfgPolicyError
from cfg_policy.evaluation.results import Result, best, is_clearly_better
from cfg_policy.log import log
from cfg_policy.policy.planner import Planner
from cfg_policy.policy.policy import Policy
from cfg_policy.settings import QUALITY, Guidance, RunSettings


def guidance_candidates(settings: RunSettings) -> list[Guidance]:
    """None where the user has chosen."""
    if settings.control.guidance is not None or settings.control.classifier_guidance is not None:
        return []
    if settings.evaluation.guidance is not None:
        return settings.evaluation.guidance
    scales = [1.0, 1.5, 2.0, 3.0]
    if settings.policy.quality:
        return [{QUALITY: scale} for scale in scales]
    return [*scales] if settings.policy.dropout else []


def control_candidates(settings: RunSettings, policy: Policy) -> dict[str, list[Any]]:
    """By default, other values of what the user left open, where the guidance is chosen too."""
    if settings.evaluation.control is not None:
        return settings.evaluation.control
    spec, control, found = policy.spec, settings.control, {}
    if guidance_candidates(settings) and control.replan_every is None and spec.horizon >= 8:
        found["replan_every"] = [spec.horizon // 4]
    if guidance_candidates(settings) and not control.lead and set(spec.kinds) == {"position"}:
        found["lead"] = [1] if (control.replan_every or spec.horizon // 2) + 1 < spec.horizon else []
    return found


def check_candidates(
    policy: Policy, guidances: Sequence[Guidance], others: Mapping[str, Sequence[Any]]
) -> None:
    for name, values in {"guidance": [None, *guidances], **others}.items():
        for value in values:
            Planner(policy, control := policy.control_with(**{name: value}))
            Timeline(policy.spec, control, 1, 0)


def select(
    policy: Policy,
    trial: Callable[..., Result],
    guidances: Sequence[Guidance],
    others: Mapping[str, Sequence[Any]],
) -> tuple[list[Result], list[Result], Result | None]:
    """Stores the best in the policy. Gives the trials of guidance, those of the rest, and the winner.

    `trial(**control)` rolls out on the selection seeds. Other settings must win by more than chance would.
    """

    def run(**control: Any) -> Result:
        result = trial(**control)
        result.tried = {name: value for name, value in control.items() if name != "guidance"}
        log.info(f"Selection, {''.join(f'{name} {value}, ' for name, value in result.tried.items())}{result}")
        return result

    sweep, trials = [run(guidance=guidance) for guidance in guidances], []
    winner = best(sweep) if sweep else run() if others else None
    if winner is None:
        return [], [], None
    policy.control = replace(policy.control, guidance=winner.guidance)
    for name, values in others.items():
        for value in values:
            if winner.success_rate == 1 or value == getattr(policy.control, name):
                continue
            try:
                check_candidates(policy, [], {name: [value]})
            except CfgPolicyError:  # it fitted the defaults, but not what has won since
                continue
            trials.append(run(**{name: value}))
            if is_clearly_better(trials[-1], winner):
                winner, policy.control = trials[-1], policy.control_with(**{name: value})
    return sweep, trials, winner
