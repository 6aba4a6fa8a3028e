from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from toys import noisy, step_of, trained, untrained

from cfg_policy import CfgPolicyError, Controller, Policy, export, register_backbone, register_encoder
from cfg_policy.control.onnx_graph import OnnxGraph
from cfg_policy.networks import parts


class OneTokenPerFrame(nn.Linear):
    def __init__(self, shape, width):
        super().__init__(shape[-1], width)


class Shallow(nn.Module):
    def __init__(self, horizon, action_size, tokens, width, depth):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Flatten(), nn.BatchNorm1d(tokens * width), nn.Linear(tokens * width, 1)
        )

    def forward(self, x, t, tokens):
        return self.layers(tokens)[..., None] - x * t[..., None]


@pytest.fixture(autouse=True)
def empty_registries(monkeypatch):
    monkeypatch.setattr(parts, "_backbones", {})
    monkeypatch.setattr(parts, "_encoders", {})


def test_own_parts_train_act_and_load_only_once_registered(tmp_path):
    register_encoder("frames", OneTokenPerFrame)
    register_backbone("shallow", Shallow)
    policy = trained(noisy(), backbone="shallow", encoders={"state": "frames"})
    policy.save(tmp_path)

    parts._backbones.clear()
    parts._encoders.clear()
    with pytest.raises(CfgPolicyError, match=r"register_encoder\('frames'"):
        Policy.load(tmp_path)
    register_encoder("frames", OneTokenPerFrame)
    with pytest.raises(CfgPolicyError, match=r"register_backbone\('shallow'"):
        Policy.load(tmp_path)
    register_backbone("shallow", Shallow)

    controller = Controller(Policy.load(tmp_path), guidance=2, steps=2)
    assert not isinstance(controller.plans.runtime, partial)
    controller.reset(seed=0)
    first = step_of(noisy()[0])
    expected = policy.plan({"state": [[first["state"]] * 2]}, guidance=2, steps=2, seed=0)
    np.testing.assert_allclose(controller.act(first), expected[0, 0], atol=1e-4)


def test_a_network_that_cannot_be_exported_runs_eagerly_and_says_so(capsys):
    class Branching(Shallow):
        def forward(self, x, t, tokens):
            return x if tokens.sum().item() > 0 else -x

    register_backbone("branching", Branching)
    policy = untrained(backbone="branching")
    assert Controller(policy, steps=1, device="cpu").act([0, 0]).shape == (2,)
    assert "runs eagerly" in capsys.readouterr().out


def test_an_encoder_of_the_wrong_shape_is_named():
    register_encoder("flat", lambda shape, width: nn.Flatten())
    with pytest.raises(CfgPolicyError, match=r"'state' must give \(batch, tokens, 32\)"):
        untrained(encoders={"state": "flat"})


class Unruly(nn.Module):
    """It keeps what `prepare` saw, changes an argument, and branches."""

    def __init__(self, horizon, action_size, tokens, width, depth):
        super().__init__()
        self.condition, self.head = nn.Linear(width, action_size), nn.Linear(action_size, action_size)

    def prepare(self, tokens):
        self.memory = self.condition(tokens.mean(1, keepdim=True))
        return tokens

    def forward(self, x, t, tokens):
        t *= 0.5
        x = x + self.memory + t[..., None]
        return torch.cond(t.sum() > 0, lambda x: self.head(x), lambda x: -x, (x,))


def test_a_users_backbone_compiles_with_all_its_side_effects(tmp_path):
    register_backbone("unruly", Unruly)
    episodes = noisy()
    policy = untrained(episodes, backbone="unruly", objective="diffusion")
    fast, eager = (Controller(policy, steps=2, device="cpu", runtime=r) for r in ("auto", "eager"))
    assert isinstance(fast.plans.runtime, OnnxGraph)
    for controller in (fast, eager):
        controller.reset(seed=0)
        controller.act(step_of(episodes[0]))
    np.testing.assert_allclose(fast.chunks, eager.chunks, atol=1e-3)
    export(policy, tmp_path / "own.onnx", steps=2)
    assert b"test_parts" not in (tmp_path / "own.onnx").read_bytes()
