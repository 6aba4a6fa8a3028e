import csv

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from toys import QUIET, data_for, noisy

from cfg_policy import Episode, OptimizerSettings, Policy, PolicyModule
from cfg_policy.training import optimizer
from cfg_policy.training.optimizer import MuonAdamW, in_blocks, orthogonalise, rate_factor


def test_a_plain_trainer_with_the_users_logger_learns_and_saves_in_one_call(tmp_path):
    states = np.random.default_rng(0).uniform(-1, 1, (640, 1))
    data = data_for([Episode({"state": states}, 100 + 50 * states)], 64, history=1, horizon=1)
    module, logger = PolicyModule(data.policy), CSVLogger(tmp_path)
    trainer = lightning.Trainer(max_epochs=30, logger=logger, default_root_dir=tmp_path, log_every_n_steps=10)
    trainer.fit(module, data)
    module.save_policy(tmp_path / "mine.safetensors")

    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        losses = [float(row["train/loss"]) for row in csv.DictReader(file)]
    assert len(losses) == 30 and losses[-1] < losses[0] / 2
    actions = Policy.load(tmp_path / "mine.safetensors").plan({"state": [[[-0.5]], [[0.5]]]}, seed=0)
    assert actions.ravel() == pytest.approx([75, 125], abs=5)


def test_the_saved_weights_are_the_moving_average():
    data, weights = data_for(noisy()), []

    class Watch(lightning.Callback):
        def on_train_batch_end(self, *_):
            weights.append(data.policy.network.backbone.actions.weight.detach().clone())

    module = PolicyModule(data.policy, OptimizerSettings(ema=0.15))
    lightning.Trainer(max_steps=3, callbacks=[Watch()], **QUIET).fit(module, data)
    expected = 0.15 * (0.1 * weights[0] + 0.9 * weights[1]) + 0.85 * weights[2]
    torch.testing.assert_close(
        module.averaged_policy().network.backbone.actions.weight, expected, atol=1e-6, rtol=0
    )


def test_dropout_rates_and_null_tokens_that_learn():
    data = data_for(noisy(a=(1,), b=(1,), c=(1,)), 256, dropout=0.2, input_dropout={"b": 0.5, "c": 0})
    module = PolicyModule(data.policy)
    torch.manual_seed(0)
    dropped = module.draw_dropout(100_000)[0]
    assert dropped.float().mean(0).tolist() == pytest.approx([0.28, 0.6, 0.2], abs=0.01)
    assert dropped.all(1).float().mean() == pytest.approx(0.2, abs=0.01)
    module.losses(data.batch(0))["loss"].backward()
    assert all(null.grad.abs().sum() > 0 for null in data.policy.network.nulls)


def test_batches_depend_on_step_and_rank_alone():
    data = data_for(noisy())
    first, again, later, other_rank = data.batch(3), data.batch(3), data.batch(4), data.batch(3, rank=1)
    assert torch.equal(first.actions, again.actions) and first.seed == again.seed
    for other in (later, other_rank):
        assert not torch.equal(first.actions, other.actions) and first.seed != other.seed


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "columns"), [(64, 96), (96, 64)])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_orthogonalising_keeps_the_singular_vectors_and_brings_the_values_near_one(
    kind, rows, columns, scale
):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(rows, columns), full_matrices=False)
    spectra = torch.stack([torch.ones(64), torch.logspace(0, -2, 64), torch.eye(64)[0], torch.zeros(64)])
    found = orthogonalise((scale * left * spectra[:, None] @ right).to(kind)).float()
    assert torch.linalg.matrix_norm(found, 2).max() < 1.35 and not found[3].any()
    assert ((left.T @ found @ right.T).diagonal(0, 1, 2)[spectra > 0] - 1).abs().max() < 0.3


@pytest.mark.parametrize(
    ("shape", "block"), [((224, 160), 224), ((448, 1344), 112), ((256, 256), 128), ((257, 256), 257)]
)
def test_only_large_matrices_are_cut_into_blocks(shape, block):
    assert in_blocks(torch.empty(2, *shape)).shape == (2 * shape[0] // block, block, shape[1])


def test_our_optimiser_matches_torchs_muon_and_adamw(monkeypatch):
    exact = (
        15 / 8,
        -10 / 8,
        3 / 8,
    )  # repeated, this takes every singular value to 1, however they were scaled
    monkeypatch.setattr(optimizer, "QUINTICS", [exact] * 10)
    torch.manual_seed(0)
    start, gradients = torch.randn(2, 96, 64), torch.randn(3, 2, 96, 64)
    ours, theirs = ([weight.clone().requires_grad_() for weight in start] for _ in range(2))
    common = {"lr": 0.01, "weight_decay": 0.1}
    optimisers = [
        MuonAdamW([{"params": ours[:1], "muon": True}, {"params": ours[1:]}], **common),
        torch.optim.Muon(
            theirs[:1], adjust_lr_fn="match_rms_adamw", ns_coefficients=exact, ns_steps=10, **common
        ),
        torch.optim.AdamW(theirs[1:], **common),
    ]
    for pair in gradients:
        for weight, gradient in zip(ours + theirs, [*pair, *pair], strict=True):
            weight.grad = gradient.clone()
        for optimiser in optimisers:
            optimiser.step()
    for mine, reference, before in zip(ours, theirs, start, strict=True):
        assert (mine - reference).norm() < 0.03 * (reference - before).norm()


def test_the_rate_rises_then_decays():
    assert [rate_factor(step, 1000, 0.1) for step in (0, 49, 500, 1000)] == pytest.approx([0.01, 0.5, 0.5, 0])


def test_a_users_trainer_may_clip_gradients_in_mixed_precision():
    data = data_for(noisy(), width=64)
    before = data.policy.network.backbone.condition.weight.clone()
    options = {"precision": "bf16-mixed", "gradient_clip_val": 1}
    lightning.Trainer(max_steps=2, **QUIET | options).fit(PolicyModule(data.policy), data)
    assert not torch.equal(data.policy.network.backbone.condition.weight, before)


def test_a_gradient_scalers_overflow_skips_muons_step_too():
    weight, scaler = torch.ones(64, 64, requires_grad=True), torch.amp.GradScaler("cpu")
    muon = MuonAdamW([{"params": [weight], "muon": True}], fused=True)
    scaler.scale(1e36 * weight.sum()).backward()
    scaler.step(muon)
    assert (weight == 1).all()
