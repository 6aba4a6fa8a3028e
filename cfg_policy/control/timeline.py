"""Which action belongs to which tick, and what a new plan has to continue."""

import numpy as np

from cfg_policy.errors import CfgPolicyError
from cfg_policy.policy.actions import at_rest
from cfg_policy.settings import ControlSettings
from cfg_policy.spec import Spec

# By default, commit fills replan_every up to STEADY_TICKS, or the robot would dither.
STEADY_TICKS, MOST_COMMITTED = 6, 3


class Timeline:
    """Row i of a member's plan is for the tick i - lead after the observation that the plan was made on.

    The rows past the horizon are at rest. `age` counts the ticks since that observation.
    """

    def __init__(self, spec: Spec, control: ControlSettings, batch: int, longest_delay: int) -> None:
        self.spec, self.lead, self.continuity = spec, control.lead, control.continuity
        self.replan_every = control.replan_every or max(1, spec.horizon // 2)
        if (room := spec.horizon - self.lead - self.replan_every) < 0:
            raise CfgPolicyError(
                f"replan_every ({self.replan_every}) plus lead ({self.lead}) "
                f"exceeds the horizon ({spec.horizon})."
            )
        usual = min(STEADY_TICKS - self.replan_every, MOST_COMMITTED, spec.prefix - self.lead, room)
        self.commit = max(0, usual) if control.commit is None else control.commit
        if self.commit > room:
            raise CfgPolicyError(
                f"commit ({self.commit}) plus replan_every and lead exceeds the horizon ({spec.horizon})."
            )
        self.rows = np.zeros((batch, spec.horizon + 1 + longest_delay, spec.action_size), dtype=np.float32)
        self.age = np.zeros(batch, dtype=np.int64)
        self._members, self._places = np.arange(batch), np.arange(self.rows.shape[1])

    def take(self, moving: np.ndarray | bool) -> np.ndarray:
        """This tick's actions (batch, action). Members that are not moving repeat their last."""
        self.age += moving
        return self.rows[self._members, np.minimum(self.age + (self.lead - 1), len(self._places) - 1)]

    def expire(self, members: np.ndarray, age: int) -> None:
        """Make new plans due. Until one comes, such a member repeats its last action."""
        self.rows[members], self.age[members] = self.take(False)[members, None], age

    def ahead(self, members: np.ndarray) -> np.ndarray:
        """Their plans as if made on this tick's observation."""
        places = np.minimum(self.age[members, None] + self._places, len(self._places) - 1)
        return self.rows[members[:, None], places]

    def prefix(self, members: np.ndarray, delay: int) -> tuple[np.ndarray, int]:
        """What the old plans go on with (members, horizon, action), and how much of it is committed."""
        ticks = max(delay, self.commit) if self.continuity else 0
        committed = min(ticks + self.lead, self.spec.horizon) if ticks else 0
        return self.ahead(members)[:, : self.spec.horizon], committed

    def adopt(self, members: np.ndarray, chunks: np.ndarray, delays: np.ndarray, age: int = 0) -> None:
        """Follow plans made `age` ticks ago, once the old ones have run for `delays` (members,) more."""
        rows = np.empty((len(members), *self.rows.shape[1:]), dtype=np.float32)
        rows[:, : self.spec.horizon] = chunks
        rows[:, self.spec.horizon :] = at_rest(chunks[:, -1:], self.spec)
        if delays.any():
            late = self._places < np.where(delays, delays + self.lead, 0)[:, None]
            rows[late] = self.ahead(members)[late]
        self.rows[members], self.age[members] = rows, age
