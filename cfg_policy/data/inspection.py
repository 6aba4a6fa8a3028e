"""All that `cfg-policy inspect` says about a set."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cfg_policy.data.checks import Findings, examine
from cfg_policy.data.describe import describe_input
from cfg_policy.data.episodes import Demos, column_of, listed
from cfg_policy.data.prepare import prepare
from cfg_policy.data.sensors import BOOKKEEPING, Choice, choose_sensors
from cfg_policy.errors import CfgPolicyError
from cfg_policy.policy.reader import Reader
from cfg_policy.settings import PolicySettings


@dataclass
class Inspection:
    demos: Demos
    findings: Findings
    choice: Choice
    frames: dict[str, np.ndarray] = field(repr=False)  # by camera, as the network gets them
    errors: list[str]  # sensors that cannot be read

    def as_dict(self) -> dict[str, Any]:
        lengths = [len(episode) for episode in self.demos]
        return {
            "format": self.demos.format,
            "episodes": len(lengths),
            "steps": sum(lengths),
            "lengths": lengths,
            "control_period": self.demos.control_period,
            "splits": self.demos.splits,
            "keys": self.findings.keys,
            "inputs": self.choice.inputs,
            "left_out": self.choice.left_out,
            "warnings": self.findings.warnings + self.errors,
        }

    def __str__(self) -> str:
        demos, lengths = self.demos, [len(episode) for episode in self.demos]
        rate = f"{1 / demos.control_period:.4g} Hz" if demos.control_period else "no stated rate"
        lines = [
            f"{demos.format}: {len(demos)} episodes, {sum(lengths)} steps, {rate}",
            f"Episode lengths: {min(lengths)} to {max(lengths)}, median {np.median(lengths):g}",
            *(f"Split '{name}': {len(numbers)} episodes" for name, numbers in demos.splits.items()),
            "",
        ]
        width = max(map(len, self.findings.keys))
        for key, about in self.findings.keys.items():
            low, high = ([v for v in about.get(end, ()) if v is not None] for end in ("min", "max"))
            span = f"{min(low):.4g} to {max(high):.4g}" if low else listed(about.get("values", ()), 3)
            shape, use = str(tuple(about["shape"])), self.choice.left_out.get(key, "")
            lines.append(f"{key:{width}}  {shape:15} {about['dtype']:8} {span:24} {use}".rstrip())
            if "names" in about:
                lines.append(f"{'':{width}}  columns: {listed(about['names'], 16)}")
        lines += ["", f"Default inputs: {', '.join(self.choice.inputs) or 'none; see below'}"]
        return "\n".join(lines + [f"Warning: {warning}" for warning in self.findings.warnings])


def inspect_demos(demos: Demos, settings: PolicySettings) -> Inspection:
    """A key that cannot be read does not hide the others."""
    readable, frames = [], {}
    errors: list[str] = []
    warnings: list[str] = []
    for key in dict.fromkeys([*demos.observation_keys, *demos.label_keys]):
        having = Demos([e for e in demos if e.has(key)])
        is_sensor = key not in demos.extras and not BOOKKEEPING.fullmatch(key)
        try:
            item = describe_input(key, {key: key}, having, settings)
            if item.is_camera and not is_sensor:
                continue
            if item.is_camera:
                frames[key] = prepare(having, Reader(item), {})
            elif len(shapes := {column_of(e, key).view(slice(-1, None)).shape[1:] for e in having}) > 1:
                raise CfgPolicyError(f"'{key}' has different shapes in different episodes: {sorted(shapes)}.")
            readable.append(key)
        except CfgPolicyError as error:
            (errors if is_sensor else warnings).append(str(error))
    findings = examine(demos, readable, frames)
    try:
        choice = choose_sensors(demos)
    except CfgPolicyError as error:
        choice = Choice(warnings=[] if errors else [f"Training needs a choice. {error}"])
    findings.warnings = [*demos.notes, *findings.warnings, *warnings, *choice.warnings]
    return Inspection(demos, findings, choice, frames, errors)
