import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from toys import noisy, trained

from cfg_policy.policy.scaling import Scaler


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(arrays(np.float32, (6, 3), elements=st.floats(-1e4, 1e4, width=32)))
def test_scaling_round_trips(values):
    scaler = Scaler(3)
    scaler.fit(torch.from_numpy(values).split(7))
    restored = scaler.restore(scaler(torch.from_numpy(values)))
    np.testing.assert_allclose(restored, values, atol=1e-5 * np.abs(values).max() + 1e-6)


def test_constant_and_nearly_constant_columns_are_harmless():
    episodes = noisy(state=(3,), lone=(1,))
    for episode in episodes:
        episode.actions[:, 1] = 0.7
        episode.observations["state"][:, 1] = 1.569 + 0.0005 * episode.observations["state"][:, 1]
        episode.observations["state"][:, 2] = 0
        episode.observations["lone"] *= 0.0005
    policy = trained(episodes, history=1)
    state, lone = torch.tensor([[[0, 1.58, 5.0]]]), torch.tensor([[[0.5]]])
    actions = policy.plan({"state": state, "lone": lone}, guidance=2)
    assert np.isfinite(actions).all() and (actions[..., 1] == np.float32(0.7)).all()
    assert policy.standardisers[0](state).abs().max() < 1
    assert policy.standardisers[1](lone).abs().max() < 6


def test_a_large_offset_does_not_flatten_a_column():
    values = np.random.default_rng(0).normal((500_000, 4_000_000), 10, (1000, 2)).astype(np.float32)
    scaler = Scaler(2)
    scaler.fit(torch.from_numpy(values).split(7))
    np.testing.assert_allclose(scaler(torch.from_numpy(values)).std(0), 1, atol=0.01)
