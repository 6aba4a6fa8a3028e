"""All of a policy but its weights: enough to read observations and to follow plans made elsewhere."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from cfg_policy.errors import CfgPolicyError
from cfg_policy.policy.reader import Reader
from cfg_policy.settings import ControlSettings, View
from cfg_policy.spec import Spec

Bounds = tuple[list[float], list[float]]


@dataclass
class Demonstrated:
    """What the training data was, and what it did, in the robot's units."""

    ranges: dict[str, Bounds] = field(default_factory=dict)  # of each vector input
    largest_step: list[float] | None = None  # of each action column, in one tick
    episodes: list[str] | None = None  # digests of those trained on
    view: View = field(default_factory=View)
    fingerprint: str | None = None


class Description:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.control = ControlSettings()
        self.env_map: dict[str, str] = {}
        self.action_bounds: Bounds | None = None
        self.demonstrated = Demonstrated()
        keys = [item.selector.key for item in spec.inputs if not item.is_goal and not item.is_quality]
        self.readers = {item.name: Reader(item, keys.count(item.selector.key) > 1) for item in spec.inputs}

    def control_with(self, **overrides: Any) -> ControlSettings:
        """The controller defaults, with those overrides that are not None."""
        known = [setting.name for setting in fields(ControlSettings)]
        if unknown := [name for name in overrides if name not in known]:
            raise CfgPolicyError(f"{unknown} is not among the control settings: {known}.")
        given = {name: value for name, value in overrides.items() if value is not None}
        if "classifier_guidance" in given:  # it takes the place of a stored scale, not a place on top of it
            given.setdefault("guidance", 1.0)
        if isinstance(given.get("absent"), str):
            given["absent"] = [given["absent"]]
        if isinstance(stored := self.control.guidance, dict) and "absent" in given:
            given.setdefault("guidance", {key: stored[key] for key in stored if key not in given["absent"]})
        return replace(self.control, **given)
