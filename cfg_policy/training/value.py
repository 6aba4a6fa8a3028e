"""How much better each step turned out than its observation promised, by a learned value function."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from scipy.signal import lfilter
from torch import Tensor, nn
from tqdm import tqdm

from cfg_policy.data.episodes import REWARD, SUCCESS, Demos
from cfg_policy.data.windows import Windows
from cfg_policy.errors import CfgPolicyError
from cfg_policy.networks.layers import Gated, Head
from cfg_policy.policy.policy import Policy
from cfg_policy.settings import OptimizerSettings
from cfg_policy.training.memory import keep_freed_memory
from cfg_policy.training.optimizer import build_optimizer, has_bf16, rate_factor

TARGET_TRACES = (1.0, 0.95, 0.95)  # TD(lambda), one per refit: first the plain returns, then less noisy ones
ADVANTAGE_TRACE = 0.9
MOST_STEPS, PASSES = 500, 20  # of each refit


class Value(nn.Module):
    """It starts from copies of the policy's encoders."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        places = [policy.spec.inputs.index(item) for item in policy.spec.sensed()]
        self.standardisers = nn.ModuleList(copy.deepcopy(policy.standardisers[place]) for place in places)
        self.encoders = nn.ModuleList(copy.deepcopy(policy.network.encoders[place]) for place in places)
        features, width = sum(policy.network.nulls[place].numel() for place in places), policy.settings.width
        self.layers = nn.Sequential(
            nn.Linear(features, width), *(Gated(width) for _ in range(4)), Head(width, 1)
        )

    def forward(self, observations: Sequence[Tensor]) -> Tensor:
        """Per input (batch, frames, *shape) -> (batch,)."""
        parts = zip(self.encoders, self.standardisers, observations, strict=True)
        tokens = [encode(scale(values)).flatten(1) for encode, scale, values in parts]
        return self.layers(torch.cat(tokens, dim=1))[:, 0]


class Outcomes:
    """Rewards per step: 1 at the end of a success where episodes say so, and else those recorded."""

    def __init__(self, demos: Demos) -> None:
        by_success = any(episode.labels.get(SUCCESS) for episode in demos)
        if not by_success:
            demos.require(REWARD)
        self.judged = np.array([SUCCESS in e.labels if by_success else e.rewards is not None for e in demos])
        self.rewards = [np.zeros(len(episode)) for episode in demos]
        for place in np.flatnonzero(self.judged):
            if by_success:
                self.rewards[place][-1] = bool(demos[int(place)].labels[SUCCESS])
            else:
                self.rewards[place][:] = demos[int(place)].rewards
        every = np.concatenate(self.rewards)
        if not np.isfinite(every).all() or not every.any():
            raise CfgPolicyError(
                "Advantages need an episode labelled as a success, or finite rewards that are not all 0."
            )
        lengths = np.array([len(episode) for episode in demos])
        self.discount = 1 - 1 / max(2, lengths[self.judged].mean())
        # Only the clock stopped the longest episodes, and nobody judged the end of the others.
        won = np.array([bool(episode.labels.get(SUCCESS)) for episode in demos])
        self.goes_on = ~self.judged | ((lengths == lengths[self.judged].max()) & ~won)

    def advantages(self, values: np.ndarray, trace: float) -> np.ndarray:
        """Generalised advantages (steps,), from the value of each step (steps,)."""
        found, ends = [], np.cumsum([len(rewards) for rewards in self.rewards])
        for rewards, now, goes_on in zip(
            self.rewards, np.split(values, ends[:-1]), self.goes_on, strict=True
        ):
            surprises = rewards + self.discount * np.append(now[1:], goes_on * now[-1]) - now
            found.append(lfilter([1], [1, -self.discount * trace], surprises[::-1])[::-1])
        return np.concatenate(found)


def advantages(
    demos: Demos, windows: Windows, rows: np.ndarray, policy: Policy, batch_size: int, seed: int, device: str
) -> np.ndarray:
    """-> (steps,). The value function is fitted on those of `rows` whose episodes have an outcome."""
    outcomes = Outcomes(demos)
    rows = rows[outcomes.judged[windows.episode[rows]]]
    steps, rng = min(MOST_STEPS, 1 + PASSES * len(rows) // batch_size), np.random.default_rng([seed, 1])
    values = np.zeros(len(windows))
    returns = outcomes.advantages(values, 1.0)[rows]
    mean, spread = returns.mean(), returns.std() or 1.0

    keep_freed_memory(True)  # the policy's training follows, and hands it back

    def predict(rows: np.ndarray) -> Tensor:
        with torch.autocast(device, torch.bfloat16, has_bf16(device)):
            return model([windows.history(item, rows).to(device) for item in policy.spec.sensed()])

    with (
        torch.random.fork_rng(None if device == "cuda" else []),
        tqdm(total=steps * len(TARGET_TRACES), desc="Fitting values", leave=False) as bar,
    ):
        torch.manual_seed(seed)
        model = Value(policy).to(device)
        optimizer = build_optimizer(model, OptimizerSettings(learning_rate=2e-3))
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: rate_factor(step % steps, steps, 0.03)
        )
        for trace in TARGET_TRACES:
            targets = torch.tensor(
                (values + outcomes.advantages(values, trace) - mean) / spread, dtype=torch.float32
            )
            model.train()
            for drawn in rng.choice(rows, (steps, batch_size)):
                optimizer.zero_grad()
                (predict(drawn) - targets[drawn].to(device)).square().mean().backward()
                optimizer.step()
                schedule.step()
                bar.update()
            model.eval()
            with torch.no_grad():
                batches = np.array_split(np.arange(len(windows)), 1 + len(windows) // batch_size)
                values = mean + spread * torch.cat([predict(batch) for batch in batches]).cpu().numpy()
    return outcomes.advantages(values, ADVANTAGE_TRACE)
