"""A controller for a robot that does not pause: plans are made in the background."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from cfg_policy.control.controller import Controller, PolicyLike
from cfg_policy.control.safety import RangeCheck, RateCheck, limit_step
from cfg_policy.errors import CfgPolicyError
from cfg_policy.log import log
from cfg_policy.policy.actions import at_rest
from cfg_policy.policy.policy import Request
from cfg_policy.settings import ActionKind, Guidance, check_action_kind
from cfg_policy.settings import check_range as check_number
from cfg_policy.spec import action_kinds

ROBOT = np.zeros(1, dtype=np.int64)  # the only member
DELAYS_REMEMBERED = 10


@dataclass
class Statistics:
    ticks: int = 0
    plans: int = 0
    late_plans: int = 0  # took longer than the actions that were committed for them
    underruns: int = 0  # ticks for which no plan had an action
    limited_steps: int = 0
    latencies: deque[float] = field(default_factory=lambda: deque(maxlen=10_000), repr=False)  # seconds

    def __str__(self) -> str:
        median, worst = 1e3 * np.percentile(self.latencies or [math.nan], [50, 100])
        return (
            f"{self.ticks} ticks, {self.underruns} underruns, {self.limited_steps} limited steps; "
            f"{self.plans} plans, {self.late_plans} late, latency {median:.3g} ms, at worst {worst:.3g} ms"
        )


class RealTimeController(Controller):
    """`act` waits only for an episode's first plan. After an error other than a bad observation, `reset`.

    When plans run out, positions are held and deltas and velocities are zero, for `patience` seconds; then
    `act` raises. `action_kind` declares the kinds where training did not. Without them it raises at once.
    """

    def __init__(
        self,
        policy: PolicyLike,
        guidance: Guidance | None = None,
        replan_every: int | None = None,
        *,
        action_kind: ActionKind | Mapping[str, ActionKind] | None = None,
        patience: float = 0.5,
        limit_steps: bool = True,
        check_range: bool = True,
        check_rate: bool = True,
        clock: Callable[[], float] = time.perf_counter,
        **options: Any,
    ) -> None:
        if wrong := {"num_envs", "delay"} & options.keys():
            raise CfgPolicyError(
                f"A real-time controller drives one robot and measures its delay: drop {wrong}."
            )
        check_number(0, patience=patience)
        check_action_kind(action_kind)
        options.setdefault("threads", max(1, torch.get_num_threads() - 1))  # the robot's loop needs a core
        super().__init__(policy, guidance, replan_every, **options)
        spec, demonstrated = self.policy.spec, self.policy.demonstrated
        declared = action_kinds(action_kind, spec.action_size, spec.action_names)
        kinds = tuple(trained or given for trained, given in zip(spec.kinds, declared, strict=True))
        self._spec = self._timeline.spec = replace(spec, action_kinds=kinds)
        if None in kinds:
            log.warning(
                "Warning: the kind of some actions is undeclared, so their steps are not limited, and act "
                "raises as soon as plans run out. Pass action_kind='position', 'delta' or 'velocity'."
            )
        if limit_steps and "position" in kinds and demonstrated.largest_step is None:
            raise CfgPolicyError(
                "This policy file has no record of step sizes. Retrain, or pass limit_steps=False."
            )
        is_limited = [limit_steps and kind == "position" for kind in kinds]
        self._largest = np.where(is_limited, demonstrated.largest_step or np.inf, np.inf).astype(np.float32)
        self._check_range = RangeCheck(self._history.inputs if check_range else (), demonstrated)
        self._check_rate = RateCheck(spec.control_period, patience) if check_rate else None
        self._clock, self._patience = clock, patience
        self._worker: Executor = ThreadPoolExecutor(1, "cfg-policy planner")
        self.statistics, self._is_closed = Statistics(), False
        self._delays = deque([self._warm_up()], maxlen=DELAYS_REMEMBERED)
        self._pending: Future[tuple[np.ndarray, float]] | None = None
        self.reset()

    def reset(self, seed: int | Sequence[int | None] | None = None, mask: Any = None) -> None:
        """Start an episode. A plan that is under way is never used."""
        super().reset(seed, mask)
        if not self._fresh[0]:
            return
        if self._pending is not None:
            self._pending.cancel()
        self._pending = None
        self._last: np.ndarray | None = None
        self._failure: Exception | None = None
        self._dry_since: float | None = None
        self._asked_at = self._committed_ticks = 0

    def act(self, observation: Any, active: Any = None) -> np.ndarray:
        """The observation as the robot gave it -> the action (action,)."""
        if self._is_closed:
            raise CfgPolicyError("This controller is closed. Make a new one.")
        if self._failure is not None:
            raise CfgPolicyError(f"Call reset before going on. Control stopped because: {self._failure}")
        if active is not None:
            raise CfgPolicyError("A real-time controller drives one robot, which is always active.")
        frames = self._history.read(observation)
        self._check_range(frames, is_first=self._last is None)
        self._history.push(frames)
        try:
            self._last = self._start() if self._last is None else self._continue(self._last)
        except Exception as error:  # going on after a gap could move the robot suddenly
            self._failure = error
            raise
        self.statistics.ticks += 1
        return self._last.copy()

    def close(self) -> None:
        self._worker.shutdown(wait=False, cancel_futures=True)
        self._is_closed = True
        super().close()

    def _warm_up(self) -> int:
        """Plan a few times on nothing, and give the delay in ticks that this suggests."""
        spec = self._spec
        values = [np.full_like(f, "go") if f.dtype == object else f for f in self._history.frames]
        noise = np.zeros((1, *self.plans.noise_shape), np.float32)
        blank = Request(noise, np.zeros((1, spec.horizon, spec.action_size), np.float32), ROBOT, values)
        *_, (_, seconds) = (self._submit(blank).result() for _ in range(3))
        return max(1, math.ceil(seconds / spec.control_period)) if spec.control_period else 1

    def _submit(self, request: Request) -> Future[tuple[np.ndarray, float]]:
        start = self._clock()
        return self._worker.submit(lambda: (self._plan(request), self._clock() - start))

    def _start(self) -> np.ndarray:
        self._receive(self._submit(self._request(ROBOT, 0)), 0)
        self._fresh[0] = False
        if self._check_rate:
            self._check_rate.start(self._clock())
        return self._timeline.take(True)[0]

    def _continue(self, last: np.ndarray) -> np.ndarray:
        now, timeline, tick = self._clock(), self._timeline, self.statistics.ticks
        if self._check_rate:
            self._check_rate(now)
        if self._pending is not None and self._pending.done():
            self._delays.append(delay := tick - self._asked_at)
            self.statistics.late_plans += delay > self._committed_ticks
            self._receive(self._pending, delay)
            self._pending = None
        left = self._spec.horizon - timeline.lead - timeline.age[0]
        if left <= 0:
            self._run_dry(now, last)
        else:
            self._dry_since = None
        self.delay = max(self._delays)
        if self._pending is None and (timeline.age[0] >= self.replan_every or left <= self.delay + 1):
            # Rows past the old plan's end are no actions. Committed, they would come back as if they were.
            self._asked_at, self._committed_ticks = tick, min(max(self.delay, timeline.commit), max(0, left))
            request = self._request(ROBOT, self.delay)
            real = self._committed_ticks and self._committed_ticks + timeline.lead
            self._pending = self._submit(request._replace(committed=request.committed.clip(max=real)))
        planned = timeline.take(True)[0]
        command = limit_step(planned, last, self._largest, self._spec)
        self.statistics.limited_steps += command is not planned
        return command

    def _receive(self, plan: Future[tuple[np.ndarray, float]], delay: int) -> None:
        """Follow the plan from the action that is due now. One that has expired is dropped."""
        chunks, seconds = plan.result()
        self.statistics.plans += 1
        self.statistics.latencies.append(seconds)
        if delay + self._timeline.lead < self._spec.horizon:
            self._timeline.adopt(ROBOT, chunks, ROBOT, age=delay)

    def _run_dry(self, now: float, last: np.ndarray) -> None:
        self.statistics.underruns += 1
        self._dry_since = now if self._dry_since is None else self._dry_since
        if None in self._spec.kinds:
            raise CfgPolicyError(
                "Plans ran out, and with an undeclared action_kind no command is known to be safe."
            )
        if now - self._dry_since > self._patience:
            raise CfgPolicyError(
                f"No plan came in time for {self._patience:g} s. The planner is too slow for this tick rate "
                "and horizon, or has stalled."
            )
        self._timeline.rows[0] = at_rest(last, self._spec)
