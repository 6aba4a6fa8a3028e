"""Seeded property-based tests of windows, scaling, the controller's queue and the policy file."""

import json
from contextlib import suppress

import numpy as np
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from toys import data_for, ramps, untrained

from cfg_policy import CfgPolicyError, Controller, Policy
from cfg_policy.policy.scaling import Scaler

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)
POLICY = untrained(ramps(), horizon=8)


@quick
@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 4), st.integers(1, 6))
def test_a_window_is_its_own_episodes_steps_with_the_ends_repeated(lengths, history, horizon):
    windows = data_for(ramps(lengths), history=history, horizon=horizon).windows
    (seen,), actions = windows[np.arange(sum(lengths))]
    expected = [
        [
            100 * number + min(max(t + offset, 0), length - 1)
            for offset in (*range(1 - history, 1), *range(horizon))
        ]
        for number, length in enumerate(lengths)
        for t in range(length)
    ]
    assert torch.cat([seen, actions], 1)[..., 0].tolist() == expected


@quick
@given(
    arrays(np.float32, st.tuples(st.integers(1, 12), st.integers(1, 4)), elements=st.integers(-999, 999)),
    st.sampled_from([1e-5, 1, 1e5]),
    st.integers(1, 5),
)
def test_scaling_comes_back_whatever_the_units_and_blocks(values, unit, block):
    values, scaler = torch.from_numpy(values) * unit, Scaler(values.shape[1])
    scaler.fit(values.split(block))
    torch.testing.assert_close(scaler.restore(scaler(values)), values, rtol=0, atol=1e-3 * unit)
    torch.testing.assert_close(scaler.mean, values.mean(0), rtol=0, atol=1e-3 * unit)


@quick
@given(
    st.integers(1, 4),
    st.integers(0, 1),
    st.integers(0, 3),
    st.lists(st.tuples(st.booleans(), st.booleans()), max_size=25),
)
def test_each_action_is_for_its_tick_from_a_plan_of_its_episode_that_could_have_been_ready(
    every, lead, delay, resets
):
    controller = Controller(POLICY, replan_every=every, lead=lead, delay=delay, num_envs=2, runtime="eager")

    def plan(arguments):
        """Each action says which tick it is for, and at which one it was planned."""
        now = arguments[-1][:, -1:]
        return now + np.arange(8)[:, None] * [1, 0]

    controller.plans.runtime, began = plan, np.zeros(2)
    for tick, mask in enumerate(resets):
        controller.reset(mask=mask)
        began[list(mask)] = tick
        meant_for, planned_at = controller.act(np.full((2, 2), tick)).T
        assert (meant_for == tick + lead).all() and (planned_at >= began).all()
        assert ((planned_at <= tick - delay) | (planned_at == began)).all()
        assert (tick - planned_at < max(every, delay) + delay).all()


def leaves(value, path=()):
    if not isinstance(value, dict | list) or not value:
        return [path]
    return [
        leaf
        for key in (value if isinstance(value, dict) else range(len(value)))
        for leaf in leaves(value[key], (*path, key))
    ]


@settings(quick, max_examples=150)
@given(data=st.data())
def test_a_damaged_policy_file_is_refused_with_our_error_or_plans_as_before(tmp_path_factory, data):
    POLICY.save(path := tmp_path_factory.getbasetemp() / "damaged.safetensors")
    content, state = bytearray(path.read_bytes()), np.ones((1, 2, 2))
    damage = data.draw(st.sampled_from(["cut", "flip", "field"]))
    if damage == "field":
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata()
        holder = header = json.loads(metadata["policy"])
        *parents, last = data.draw(st.sampled_from(leaves(header)))
        for key in parents:
            holder = holder[key]
        holder[last] = data.draw(st.sampled_from([None, -1, 0, 10**9, "x", [], [7]]))
        content = safetensors.torch.save(POLICY.state_dict(), metadata | {"policy": json.dumps(header)})
    else:
        place = data.draw(st.integers(0, 5000) | st.integers(0, len(content) - 1))
        content[place] ^= 1 << data.draw(st.integers(0, 7))
        content = content[:place] if damage == "cut" else content
    path.write_bytes(content)
    with suppress(CfgPolicyError):
        assert np.array_equal(Policy.load(path).plan(state, seed=0), POLICY.plan(state, seed=0))
