import numpy as np
import pytest
import torch
from torch.nn import functional
from toys import histories, noisy, step_of, trained

from cfg_policy import Controller, Episode, Policy
from cfg_policy.control.onnx_graph import OnnxGraph
from cfg_policy.networks.parts import OUR_BACKBONES
from cfg_policy.networks.unet import ChunkNorm, Convolution, Upsampling


@pytest.mark.parametrize("backbone", OUR_BACKBONES)
@pytest.mark.parametrize(
    ("objective", "sampler"), [("flow", "euler"), ("diffusion", "ddim"), ("diffusion", "ddpm")]
)
def test_train_save_load_and_act_on_both_runtimes(backbone, objective, sampler, tmp_path):
    episodes = noisy(state=(3,), label=())
    policy = trained(episodes, backbone=backbone, objective=objective, horizon=5)
    policy.save(tmp_path)
    loaded = Policy.load(tmp_path)
    control = {"guidance": {"label": 2.0}, "steps": 2, "sampler": sampler}
    expected = policy.plan(histories(episodes), seed=0, **control)
    np.testing.assert_array_equal(loaded.plan(histories(episodes), seed=0, **control), expected)

    fast, eager = (Controller(loaded, device="cpu", runtime=r, **control) for r in ("auto", "eager"))
    assert isinstance(fast.plans.runtime, OnnxGraph)
    fast.reset(seed=1)
    eager.reset(seed=1)
    actions = np.array([[c.act(step_of(episodes[0], t)) for c in (fast, eager)] for t in range(6)])
    np.testing.assert_allclose(actions[:, 0], actions[:, 1], atol=1e-3)
    assert len(np.unique(actions[:, 0], axis=0)) > 3  # not merely the same bound twice


@pytest.mark.parametrize("backbone", OUR_BACKBONES)
@pytest.mark.parametrize(("history", "horizon", "columns"), [(1, 1, 1), (2, 10, 7), (1, 18, 7), (2, 18, 1)])
def test_any_history_horizon_and_action_size(backbone, history, horizon, columns):
    episodes = noisy(actions=columns)
    policy = trained(episodes, steps=2, backbone=backbone, history=history, horizon=horizon)
    assert policy.plan(histories(episodes, history), guidance=2).shape == (4, horizon, columns)
    assert Controller(policy, runtime="eager").act(step_of(episodes[0])).shape == (columns,)


@pytest.mark.parametrize("backbone", OUR_BACKBONES)
def test_each_action_has_its_own_time_and_examples_stay_apart(backbone):
    torch.manual_seed(0)
    network = OUR_BACKBONES[backbone](horizon=5, action_size=2, tokens=3, width=32, depth=1)
    x, t, context = torch.randn(2, 5, 2), torch.zeros(2, 5), network.prepare(torch.randn(2, 3, 32))
    before = network(x, t, context)
    t[0, 0] = 1
    after = network(x, t, context)
    assert not torch.allclose(before[0], after[0])
    torch.testing.assert_close(before[1], after[1])


@pytest.mark.parametrize("objective", ["flow", "diffusion"])
def test_a_chunk_larger_than_the_default_backbones_width_loses_its_noise(objective):
    ramp = np.linspace(-1, 1, 200)[:, None]
    episodes = [Episode({"state": ramp}, ramp.repeat(19, axis=1))]
    policy = trained(episodes, 300, 64, horizon=8, objective=objective)
    assert policy.plan(np.zeros((20, 2, 1)), seed=0).std(-1).mean() < 0.1


@pytest.mark.parametrize(("size", "stride", "padding"), [(3, 1, (1, 1)), (2, 2, (0, 1))])
def test_the_u_nets_layers_are_the_usual_ones_that_its_files_were_trained_with(size, stride, padding):
    features, layer, norm = torch.randn(2, 5, 4), Convolution(4, 6, size, stride), ChunkNorm(4)
    padded = functional.pad(features.mT, padding)
    usual = functional.conv1d(padded, layer.weight, layer.bias, stride).mT
    for training in (True, False):
        torch.testing.assert_close(layer.train(training)(features), usual)
    up = Upsampling(4, 3)
    pairs = functional.conv1d(features.mT, up.weight, up.bias).view(2, 3, 2, 5)
    torch.testing.assert_close(up(features), pairs.permute(0, 3, 2, 1).flatten(1, 2))
    torch.nn.init.normal_(norm.weight)
    torch.testing.assert_close(
        norm(features), functional.group_norm(features.mT, 1, norm.weight, norm.bias).mT
    )
