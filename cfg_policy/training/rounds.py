"""One round of `improve`: roll out, label, fine-tune, and keep the new policy only if it wins."""

import time
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from cfg_policy.data.episodes import Demos, join
from cfg_policy.evaluation.fleet import Fleet
from cfg_policy.evaluation.record import record_policy
from cfg_policy.evaluation.results import Result, best
from cfg_policy.files import write_json
from cfg_policy.log import log
from cfg_policy.policy.policy import Policy
from cfg_policy.settings import (
    ALL,
    QUALITY,
    ROLLOUT_SEED,
    SELECTION_SEED,
    Guidance,
    ImproveSettings,
    RunSettings,
)
from cfg_policy.tracking.tracker import Tracker, figures
from cfg_policy.training.assess import trial
from cfg_policy.training.datamodule import DemoDataModule
from cfg_policy.training.devices import hardware
from cfg_policy.training.fit import fit
from cfg_policy.training.folder import RunFolder
from cfg_policy.training.selection import select
from cfg_policy.training.sources import open_named

SEEDS_PER_ROUND = 100_000


@dataclass
class History:
    """improve.json. A round counts once it is written here."""

    source: str
    source_settings: dict[str, Any]  # so that `compare` groups only improvements of like runs
    settings: ImproveSettings
    earlier_rounds: int  # of the improvements that led to the source, whose seeds are used up
    rounds: list[dict[str, Any]] = field(default_factory=list)


class Rounds:
    def __init__(
        self,
        folder: RunFolder,
        derived: RunSettings,
        history: History,
        start: Policy,
        own: Demos | None,
        fleet: Fleet | None,
        tracker: Tracker,
    ) -> None:
        self.folder, self.derived, self.history, self.start = folder, derived, history, start
        self.own, self.fleet, self.tracker, self.options = own, fleet, tracker, history.settings

    def has_budget(self) -> bool:
        """Another round must fit in, and needs new rollouts."""
        seconds = [row["seconds"] for row in self.history.rounds]
        if not seconds:
            return True
        has_time = sum(seconds) + max(seconds) <= 60 * self.options.minutes
        return has_time and len(seconds) < self.options.rounds and bool(self.fleet and self.options.episodes)

    def best(self) -> Policy:
        kept = [row["round"] for row in self.history.rounds if row["kept"]]
        return Policy.load(self.folder.round(kept[-1]).policy) if kept else self.start

    def settings(self) -> RunSettings:
        stores = (self.folder.round(number).rollouts for number in range(1, len(self.history.rounds) + 2))
        return replace(
            self.derived,
            demos=[*self.derived.demos, *(str(path.resolve()) for path in stores if path.exists())],
        )

    def play(self) -> None:
        began, number, options = time.perf_counter(), len(self.history.rounds) + 1, self.options
        here, champion = self.folder.round(number), self.best()
        if self.fleet and options.episodes and not here.rollouts.exists():
            earlier = self.history.earlier_rounds + number - 1
            first = ROLLOUT_SEED * (1 + self.derived.seed) + SEEDS_PER_ROUND * earlier
            roll = partial(trial, champion, self.fleet, settings=self.derived, runtime="auto")
            at_once = (4 if champion.spec.has_camera else 20) * self.fleet.size
            record_policy(here.rollouts, champion, roll, range(first, first + options.episodes), at_once)
        settings = replace(self.settings(), seed=(self.derived.seed + number) % 2**32)
        sets = {"the demonstrations": self.own, "the rollouts": open_named(settings)}
        demos = join({name: some for name, some in sets.items() if some})
        device = hardware(settings)["accelerator"]
        data = DemoDataModule(demos, settings.policy, settings.batch_size, settings.seed, 0, champion, device)
        data.policy.action_bounds, data.policy.control = champion.action_bounds, champion.control
        # What is safe for a robot is what people demonstrated, not what the policy then did.
        learned = data.policy.demonstrated
        data.policy.demonstrated = replace(
            champion.demonstrated, episodes=learned.episodes, fingerprint=learned.fingerprint
        )
        self.tracker.offset = (number - 1) * options.steps
        policy, _ = fit(data, settings, here.checkpoint, here.checkpoint.exists(), self.tracker)
        del data.windows

        steps = sum(len(episode) for episode in demos if episode.origin == str(here.rollouts.resolve()))
        row: dict[str, Any] = {"round": number, "kept": True, "env_steps": steps}
        if self.fleet is None:
            policy.control = replace(policy.control, guidance=self._guidances(champion)[0])
            log.warning(
                "Warning: with no environment, nothing shows that this policy is better. Try it with care."
            )
        else:
            row |= self._contest(policy, champion, number, steps)
        policy.save(here.policy)
        here.checkpoint.unlink()
        row["seconds"] = time.perf_counter() - began
        self.tracker.log(options.steps, {f"improve/{name}": value for name, value in row.items()})
        self.history.rounds.append(row)
        write_json(self.folder.history, asdict(self.history))
        self.best().save(self.folder.policy)

    def _guidances(self, champion: Policy) -> list[Guidance]:
        """On quality, beside whatever the policy is guided on already."""
        before = champion.control.guidance
        others = before if isinstance(before, dict) else {} if before in (None, 1) else {ALL: before}
        return [{**others, QUALITY: scale} for scale in self.options.guidance]

    def _contest(self, policy: Policy, champion: Policy, number: int, steps: int) -> dict[str, Any]:
        """On seeds that no earlier choice used, so that the champion's luck does not defend it."""
        assert self.fleet is not None
        count = self.options.selection_episodes
        first = SELECTION_SEED + SEEDS_PER_ROUND // 10 * (self.history.earlier_rounds + number)
        seeds = range(first, first + count)
        defence = trial(champion, self.fleet, seeds, self.derived)
        sweep, _, winner = select(
            policy, partial(trial, policy, self.fleet, seeds, self.derived), self._guidances(champion), {}
        )
        assert winner is not None
        kept = best([defence, winner], prefer_plain=False) is winner
        log.info(f"Round {number} is {'kept' if kept else 'dropped'}. Before it, {defence}")
        self.tracker.log_sweep(sweep, "improve/sweep")
        results: list[Result] = [defence, *sweep]
        used = steps + sum(episode.length for result in results for episode in result.per_episode)
        before = {"success_before": defence.success_rate, "return_before": defence.mean_return}
        return {"kept": kept, "env_steps": used} | figures(winner) | before
