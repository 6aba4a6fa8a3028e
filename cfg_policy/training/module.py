"""The LightningModule."""

import copy
from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.nn import functional

from cfg_policy.files import PathLike
from cfg_policy.policy.planner import process_for
from cfg_policy.policy.policy import Policy
from cfg_policy.settings import OptimizerSettings
from cfg_policy.training.datamodule import Batch
from cfg_policy.training.memory import keep_freed_memory
from cfg_policy.training.optimizer import build_optimizer, rate_factor

PREFIX_SHARE = 0.3  # of the examples


class PolicyModule(lightning.LightningModule):
    """Trains a policy under observation dropout, and keeps the weight average that is used to act."""

    rates: Tensor
    nearness: Tensor

    def __init__(self, policy: Policy, settings: OptimizerSettings | None = None) -> None:
        super().__init__()
        self.policy, self.settings = policy.train(), settings or OptimizerSettings()
        self.process = process_for(policy.settings.objective)
        self.draws = self.settings.draws or (4 if policy.spec.has_camera else 1)
        self.trained = _trained(policy)
        self.average = nn.ParameterList(nn.Parameter(w.detach().clone(), False) for w in self.trained)
        self.register_buffer("rates", torch.tensor([item.dropout for item in policy.spec.inputs]), False)
        # Row d weighs the actions after a prefix of d: nothing on the prefix, then less and less.
        ahead = torch.arange(float(policy.spec.horizon)) - torch.arange(policy.spec.prefix + 1)[:, None]
        nearness = torch.where(ahead < 0, 0, self.settings.discount**ahead)
        self.register_buffer("nearness", nearness / nearness.mean(1, keepdim=True), False)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        policy, network = self.policy, self.policy.network
        values = [scale(value) for scale, value in zip(policy.standardisers, batch.observations, strict=True)]
        encoded = network.encode(values)
        dropped = self.draw_dropout(len(batch.actions))
        context = network.prepare(network.drop(encoded, dropped).flatten(0, 1))

        anchor = policy.actions.anchor(dict(zip(policy.spec.names, batch.observations, strict=True)))
        data = policy.actions.encode(batch.actions, anchor).repeat(self.draws, 1, 1)
        noise = torch.randn_like(data)
        t = torch.rand_like(data[:, :1, 0])
        committed = self.draw_prefixes(len(data))
        # Committed actions are shown at any noise from the chunk's own to none. Always clean, they would
        # tell the next action so well that the network learned too little from the observation.
        later = t + (1 - t) * torch.rand_like(t) if policy.spec.prefix else t
        t = torch.where(torch.arange(policy.spec.horizon, device=self.device) < committed[:, None], later, t)
        x = self.process.corrupt(data, noise, t)
        prediction = self.process.predict(network.backbone(x, t, context), x, t)
        errors = self.process.loss(prediction, data, noise, t)
        losses = {"loss": (self.nearness[committed, :, None] * errors).mean()}

        if network.classifier is not None:
            label = policy.spec.names.index(str(policy.settings.classifier))
            hidden = dropped.index_fill(-1, torch.tensor(label, device=self.device), True)
            others = network.drop(encoded, hidden).flatten(0, 1).detach()
            guess = network.classifier(x, t, self.process.levels(t)[0], others)
            losses["classifier_loss"] = functional.nll_loss(guess, values[label][:, 0].repeat(self.draws))
        return losses

    def draw_dropout(self, batch: int) -> Tensor:
        """Which inputs become null tokens, each by itself or all together: (draws, batch, inputs)."""
        chance = torch.rand(self.draws, batch, 1 + len(self.rates), device=self.device)
        return (chance[..., :1] < self.policy.settings.dropout) | (chance[..., 1:] < self.rates)

    def draw_prefixes(self, batch: int) -> Tensor:
        """How many actions of each chunk are given as committed: (batch,)."""
        longest = self.policy.spec.prefix
        if not longest:
            return torch.zeros(batch, dtype=torch.int64, device=self.device)
        chance = torch.rand(batch, device=self.device) / PREFIX_SHARE
        return torch.where(chance < 1, (chance * longest).long() + 1, 0)

    def seeded_losses(self, batch: Batch) -> dict[str, Tensor]:
        gpus = [self.device.index] if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpus):
            for generator in [torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)]:
                generator.manual_seed(batch.seed)
            return self.losses(batch)

    def held_out_loss(self, batch: Batch) -> float:
        with self.policy.evaluating():
            return self.seeded_losses(self.transfer_batch_to_device(batch, self.device, 0))["loss"].item()

    def training_step(self, batch: Batch, _: int) -> Tensor:
        losses = self.seeded_losses(batch)
        has_bar = self.trainer.progress_bar_callback is not None  # a figure for it makes a GPU wait
        for name, loss in losses.items():
            self.log(f"train/{name}", loss, prog_bar=has_bar, batch_size=len(batch.actions))
        return torch.stack(list(losses.values())).sum()

    def on_train_start(self) -> None:
        keep_freed_memory(True)

    def on_train_end(self) -> None:
        keep_freed_memory(False)

    def configure_optimizers(self) -> Any:
        optimizer = build_optimizer(self.policy.network, self.settings)
        steps, warmup = self.trainer.estimated_stepping_batches, self.settings.warmup
        # A plain function stays out of the checkpoint, so a resumed run follows its own number of steps.
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate_factor(step, steps, warmup))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        step = self.global_step
        super().optimizer_step(*args, **kwargs)
        decay = min(self.settings.ema, step / (step + 9))  # the random start is soon forgotten
        with torch.no_grad():
            torch._foreach_lerp_(list(self.average), list(self.trained), 1 - decay)

    def averaged_policy(self) -> Policy:
        """A copy of the policy with the averaged weights, on the CPU and ready to act."""
        policy = copy.deepcopy(self.policy)
        for weight, average in zip(_trained(policy), self.average, strict=True):
            weight.data.copy_(average)
        return policy.cpu().eval()

    def save_policy(self, path: PathLike) -> None:
        """Write the averaged policy as a policy file."""
        self.averaged_policy().save(path)


def _trained(policy: Policy) -> list[nn.Parameter]:
    return [weight for weight in policy.parameters() if weight.requires_grad]
