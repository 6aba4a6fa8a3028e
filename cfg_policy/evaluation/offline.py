"""Judges a policy without a simulator, by replaying recorded episodes through the controller."""

import copy
import math
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from tqdm import tqdm

from cfg_policy.control.controller import Controller, PolicyLike, as_policy
from cfg_policy.data.episodes import Demos, Episode, as_demos
from cfg_policy.data.views import open_sets
from cfg_policy.data.windows import Windows
from cfg_policy.errors import CfgPolicyError
from cfg_policy.evaluation.offline_report import OfflineReport, Replayed
from cfg_policy.files import PathLike
from cfg_policy.policy.actions import at_rest, difference
from cfg_policy.policy.policy import Policy
from cfg_policy.settings import Guidance, check_range
from cfg_policy.spec import ACTION

MOST_EPISODES = 32
PLANS_WANTED = 1000  # per replay; more would add time, and little precision
STARTS_WANTED = 32


def evaluate_offline(
    policy: PolicyLike,
    demos: PathLike | Iterable[Episode],
    episodes: int | None = None,
    seed: int = 0,
    guidance: Guidance | None = None,
    **control: Any,
) -> OfflineReport:
    """Replay up to `episodes` that training never saw or, where there are none, some that it did.

    A path is read as the training data was. Other keywords go to the Controller.
    """
    check_range(1, episodes=episodes)
    check_range(0, seed=seed)
    policy = copy.copy(as_policy(policy))
    policy.env_map = {}
    if isinstance(demos, str | os.PathLike):
        demos = open_sets([(os.fspath(demos), policy.demonstrated.view)], policy.settings, False)
    demos = as_demos(demos)
    _check_alike(demos, policy)
    trained_on = set(policy.demonstrated.episodes or ())
    seen = [episode for episode in demos if episode.digest in trained_on]
    pool = [episode for episode in demos if episode.digest not in trained_on] or seen
    count = min(len(pool), episodes or MOST_EPISODES)
    chosen = [pool[place * len(pool) // count] for place in range(count)]

    options: dict[str, Any] = {"runtime": "eager", "guidance": guidance}
    options |= {name: value for name, value in control.items() if value is not None}
    replay = Replay(policy, Windows(chosen, policy, options.get("absent") or ()), seed, options)
    rows, plans = replay.plans()
    errors = replay.errors(rows, plans)
    shuffled = {name: replay.shuffled_errors(name) for name in replay.windows.values}
    return OfflineReport(
        policy.spec,
        replay.controller.control.effective_guidance,
        replayed=[replay.episode(place, episode, rows, plans) for place, episode in enumerate(chosen[:3])],
        names=[episode.name for episode in chosen],
        seen_in_training=None if policy.demonstrated.episodes is None else [episode.name for episode in seen],
        errors={"policy": errors}
        | {name: replay.errors(rows, guess) for name, guess in replay.baselines(rows).items()},
        shuffled=shuffled,
        span=replay.span,
        start_travel=replay.start_travel(),
    )


def _check_alike(demos: Demos, policy: Policy) -> None:
    spec = policy.spec
    if abs((demos.control_period or math.nan) / (spec.control_period or math.nan) - 1) > 0.1:
        raise CfgPolicyError(
            f"The policy acts every {spec.control_period:.4g} s, but these steps are "
            f"{demos.control_period:.4g} s apart. Set data.stride or data.control_period."
        )
    named = [(ACTION, spec.action_names, demos.names_of(ACTION, spec.action_size))]
    for item in (item for item in spec.inputs if item.column_names):
        whole = demos.names_of(item.selector.key, math.prod(item.source_shape))
        if whole and set(item.column_names or ()) <= set(whole):
            named.append(
                (item.name, item.column_names, tuple(whole[c] for c in item.selector.columns(len(whole))))
            )
    for key, names, here in named:
        if names and here and here != names and (key != ACTION or set(here) == set(names)):
            raise CfgPolicyError(
                f"The columns of '{key}' are {list(here)} here, but were {list(names)} in training."
            )


class Replay:
    """All episodes side by side, as members of one controller."""

    def __init__(self, policy: Policy, windows: Windows, seed: int, options: dict[str, Any]) -> None:
        self.policy, self.spec, self.windows = policy, policy.spec, windows
        self.seed, self.options = seed, options
        self.span = policy.actions.span()
        interval = int(np.clip(len(windows) // PLANS_WANTED, 1, self.spec.horizon))
        # The recorded robot did not follow our plans, so none is committed to; and a plan starts now.
        every_row: dict[str, Any] = options | {"replan_every": interval, "commit": 0, "lead": 0}
        self.controller = Controller(policy, num_envs=len(windows.lengths), **every_row)

    def observation(
        self, rows: np.ndarray, swapped: dict[str, np.ndarray] | None = None
    ) -> dict[str, np.ndarray]:
        return {name: self.windows.raw(name, (swapped or {}).get(name, rows)) for name in self.windows.values}

    def plans(self, shuffled: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The rows at which plans were made (plans,), and those (plans, horizon, action)."""
        windows, made = self.windows, []
        self.controller.reset(self.seed)
        title = f"Replaying, {shuffled} shuffled" if shuffled else "Replaying"
        for tick in tqdm(range(windows.lengths.max()), desc=title, unit="tick", delay=1, leave=False):
            rows, active = np.minimum(windows.first + tick, windows.last), tick < windows.lengths
            self.controller.act(
                self.observation(rows, {shuffled: self._elsewhere(rows)} if shuffled else None), active
            )
            if (planned := active & (self.controller.plan_age == 0)).any():
                made.append((rows[planned], self.controller.chunks[planned]))
        rows, plans = map(np.concatenate, zip(*made, strict=True))
        return rows, plans

    def _elsewhere(self, rows: np.ndarray) -> np.ndarray:
        """Those rows of a distant episode, half its length on, so that a history stays a smooth one."""
        windows = self.windows
        own = windows.episode[rows]
        other = (own + len(windows.lengths) // 2) % len(windows.lengths)
        return (
            windows.first[other]
            + (rows - windows.first[own] + windows.lengths[other] // 2) % windows.lengths[other]
        )

    def shuffled_errors(self, name: str) -> np.ndarray | None:
        """None where the input is the same throughout, so that shuffling tells nothing."""
        first = self.windows.raw(name, self.windows.first[:1])
        sampled = np.linspace(0, len(self.windows) - 1, 256).astype(int)
        return None if (self.windows.raw(name, sampled) == first).all() else self.errors(*self.plans(name))

    def errors(self, rows: np.ndarray, plans: np.ndarray) -> np.ndarray:
        """The mean absolute error (horizon, action), over the places that lie within their episodes."""
        windows = self.windows
        episode = windows.episode[rows]
        within = rows[:, None] + np.arange(self.spec.horizon) <= windows.last[episode, None]
        later = rows > windows.first[episode]
        if later.any():  # at a first step, the baselines would know the answer
            within &= later[:, None]
        errors = np.abs(difference(plans, windows.chunks(rows).numpy(), self.spec)) * within[..., None]
        counts = within.sum(0)[:, None]
        return np.divide(errors.sum(0), counts, out=np.full(errors.shape[1:], np.nan), where=counts > 0)

    def baselines(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Plans from the last two recorded commands alone."""
        first = self.windows.first[self.windows.episode[rows]]
        last, before = (self.windows.actions[np.maximum(rows - back, first), None] for back in (1, 2))
        ahead = np.arange(1, self.spec.horizon + 1, dtype=np.float32)[:, None]
        change = np.where(self.spec.is_motion, np.float32(0), difference(last, before, self.spec))
        still = at_rest(last, self.spec).repeat(self.spec.horizon, axis=1)
        return {"hold still": still, "constant velocity": last + ahead * change}

    def start_travel(self) -> dict[str, np.ndarray]:
        """How far the commands move, as a share of their range, while a first plan is followed."""
        windows = self.windows
        rows = np.resize(windows.first, max(STARTS_WANTED, len(windows.first)))
        controller = Controller(self.policy, num_envs=len(rows), **self.options)
        controller.reset(self.seed)
        controller.act(self.observation(rows))
        ticks = min(self.spec.horizon, max(2, controller.replan_every + controller.control.lead))

        def travel(chunks: np.ndarray) -> np.ndarray:
            rest = at_rest(chunks[:, :1], self.spec).repeat(ticks, axis=1)
            moves = np.abs(difference(chunks[:, :ticks], rest, self.spec))
            return (moves / np.where(self.span > 0, self.span, np.inf)).max((1, 2))

        return {
            "policy": travel(controller.chunks),
            "recorded": travel(windows.chunks(windows.first).numpy()),
        }

    def episode(self, place: int, episode: Episode, rows: np.ndarray, plans: np.ndarray) -> Replayed:
        own = self.windows.episode[rows] == place
        return Replayed(episode.name, episode.actions, rows[own] - self.windows.first[place], plans[own])
