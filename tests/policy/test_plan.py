import numpy as np
import pytest
from toys import TWO_CLASS_TABLE, histories, moments, noisy, trained, untrained

from cfg_policy import CfgPolicyError, Controller, Episode

EPISODES = noisy(state=(3,), force=(2,), label=())
SEEN = histories(EPISODES)


@pytest.fixture
def policy():
    return untrained(EPISODES)


def batch_sizes(module):
    sizes = []
    module.register_forward_pre_hook(lambda _, arguments: sizes.append(len(arguments[0])))
    return sizes


@pytest.mark.parametrize(("guidance", "passes"), [(0, 1), (1, 1), (2, 2), ({"label": 3, "force": 1.5}, 3)])
def test_one_network_call_per_step_and_one_encoding_per_plan(policy, guidance, passes):
    calls, encodings = batch_sizes(policy.network.backbone), batch_sizes(policy.network.encoders[0])
    policy.plan(SEEN, guidance=guidance, steps=5)
    assert calls == [4 * passes] * 5
    assert encodings == [4]


def test_outside_the_interval_only_the_plain_pass_runs(policy):
    plain = policy.plan(SEEN, guidance=1, steps=4, seed=0)
    np.testing.assert_array_equal(policy.plan(SEEN, 3, steps=4, seed=0, guidance_interval=(0.8, 1)), plain)
    calls = batch_sizes(policy.network.backbone)
    assert not np.allclose(policy.plan(SEEN, 3, steps=4, seed=0, guidance_interval=(0.2, 0.5)), plain)
    assert calls == [4, 8, 8, 4]


def test_scales_compose_as_the_formula_says(policy):
    policy.actions.low.fill_(-1e3)
    policy.actions.high.fill_(1e3)

    def one_step(**control):
        return policy.plan(SEEN, steps=1, seed=0, **control)

    full, no_label, no_force = one_step(), one_step(absent=["label"]), one_step(absent=["force"])
    expected = full + 2 * (full - no_label) + 0.5 * (full - no_force)
    np.testing.assert_allclose(one_step(guidance={"label": 3, "force": 1.5}), expected, atol=1e-4)
    np.testing.assert_allclose(one_step(guidance=2), 2 * full - one_step(guidance=0), atol=1e-4)
    assert not np.allclose(full, no_label)


def test_scale_zero_ignores_the_observation(policy):
    other = {key: values[::-1] for key, values in SEEN.items()}
    np.testing.assert_array_equal(policy.plan(SEEN, 0, seed=0), policy.plan(other, 0, seed=0))
    assert not np.allclose(policy.plan(SEEN, 1, seed=0), policy.plan(other, 1, seed=0))


def test_an_absent_sensor_must_be_declared(policy):
    fewer = {key: SEEN[key] for key in ("state", "label")}
    np.testing.assert_array_equal(
        policy.plan(fewer, absent=["force"], seed=0), policy.plan(SEEN, {"force": 0}, seed=0)
    )
    with pytest.raises(CfgPolicyError, match=r"lacks \['force'\]"):
        policy.plan(fewer)


def test_stored_guidance_gives_way_to_an_absent_sensor(policy):
    expected = policy.plan(SEEN, {"label": 3}, absent=["force"], seed=0)
    policy.control.guidance = {"force": 2, "label": 3}
    np.testing.assert_array_equal(policy.plan(SEEN, absent=["force"], seed=0), expected)


def test_a_key_that_two_inputs_share_must_come_whole():
    with pytest.raises(CfgPolicyError, match=r"'state' has shape \(1,\), not \(3,\)"):
        untrained(EPISODES, inputs=["state[0]", "state[1]"]).plan({"state": np.zeros((1, 2, 1))})


def test_what_was_never_dropped_cannot_be_guided_on_or_absent():
    policy = untrained(EPISODES, input_dropout={"force": 0})
    for control in ({"guidance": {"force": 2}}, {"absent": ["force"]}):
        with pytest.raises(CfgPolicyError, match=r"\['force'\]: never dropped"):
            policy.plan(SEEN, **control)
    assert policy.plan(SEEN, guidance=2).shape == (4, 4, 2)
    with pytest.raises(CfgPolicyError, match="never dropped"):
        untrained(EPISODES, dropout=0).plan(SEEN, guidance=2)


def test_keys_may_come_in_any_order_but_not_under_other_names(policy):
    reordered = dict(reversed(SEEN.items())) | {"unused": None}
    np.testing.assert_array_equal(policy.plan(reordered, seed=0), policy.plan(SEEN, seed=0))
    renamed = {key.replace("force", "wrench"): values for key, values in SEEN.items()}
    with pytest.raises(
        CfgPolicyError, match=r"\['label', 'state', 'wrench'\].*\['state', 'force', 'label'\]"
    ):
        policy.plan(renamed)


def test_an_input_may_be_some_columns_of_a_key():
    policy, state = untrained(EPISODES, inputs=["state[2,0]"]), SEEN["state"].copy()
    expected = policy.plan({"state[2,0]": state[..., [2, 0]]}, seed=0)
    state[..., 1] = np.nan
    for given in ({"state": state}, state, {"state": state[..., [2, 0]]}):
        np.testing.assert_array_equal(policy.plan(given, seed=0), expected)
    policy.env_map = {"state[2,0]": "arm/all[0,2]"}
    np.testing.assert_array_equal(policy.plan({"arm": {"all": state[..., ::-1]}}, seed=0), expected)


@pytest.mark.parametrize(
    ("changes", "control", "cause"),
    [
        ({"state": SEEN["state"][:, 0]}, {}, "history of 2"),
        ({"state": SEEN["state"][..., :2]}, {}, r"'state' has shape \(2,\), but the policy expects \(3,\)"),
        ({"state": SEEN["state"][:1]}, {}, "batch sizes differ"),
        ({"state": SEEN["state"] * np.nan}, {}, "'state' holds a NaN"),
        ({"state": SEEN["state"] * 1e300}, {}, "'state' holds a NaN or an infinity"),
        ({"state": SEEN["state"].astype(str)}, {}, "must hold numbers"),
        ({"label": [7] * 4}, {}, r"is 7, but training saw only \[0, 1, 2\]"),
        ({}, {"noise": np.zeros((4, 3, 2))}, r"noise must be \(batch, 4, 2\)"),
        ({}, {"guidance": {"gaol": 2}}, "guidance names 'gaol'"),
        ({}, {"guidance": float("nan")}, "guidance must be"),
        ({}, {"guidance": {"label": 2}, "absent": ["label"]}, "declared absent"),
        ({}, {"guidance": [1, 2]}, "guidance must be a number"),
        ({}, {"steps": 0}, "steps must be"),
        ({}, {"sampler": "ddpm"}, "samples with euler"),
        ({}, {"classifier_guidance": 2}, "policy.classifier"),
        ({}, {"stepz": 2}, "not among the control settings"),
    ],
)
def test_mistakes_are_named(policy, changes, control, cause):
    with pytest.raises(CfgPolicyError, match=cause):
        policy.plan(SEEN | changes, **control)


@pytest.fixture(scope="module")
def two_classes():
    rng = np.random.default_rng(0)
    episodes = [
        Episode({}, rng.normal((centre, 0), 0.5, (20_000, 2)), labels={"class": label})
        for label, centre in enumerate((-1, 1))
    ]
    settings = {"horizon": 1, "width": 64, "depth": 2, "dropout": 0.3, "classifier": "class"}
    return trained(episodes, steps=1000, batch_size=512, **settings)


@pytest.mark.xdist_group("two_classes")
@pytest.mark.parametrize("method", ["guidance", "classifier_guidance"])
@pytest.mark.parametrize("scale", TWO_CLASS_TABLE)
def test_a_trained_network_gives_the_two_class_table(two_classes, method, scale):
    points = two_classes.plan({"class": np.zeros(4000, int)}, steps=100, seed=0, **{method: scale})
    assert moments(points) == pytest.approx(TWO_CLASS_TABLE[scale], abs=0.1)


@pytest.mark.xdist_group("two_classes")
def test_the_controller_follows_a_classifier(two_classes):
    controller = Controller(two_classes, num_envs=200, classifier_guidance=3)
    controller.reset(seed=0)
    assert controller.act({"class": np.ones(200, int)})[:, 0].mean() > 1.2


def test_a_plan_keeps_its_prefix_and_goes_on_in_the_same_mode_under_guidance():
    """From the same state the robot goes either up or down, and only the prefix tells which."""
    episodes = [Episode({"state": np.ones((4, 1))}, np.full(4, side)) for side in (-1.0, 1.0)]
    policy, state = trained(episodes, 1200, 256, prefix=2, width=64, depth=2), np.ones((200, 2, 1))
    assert (policy.plan(state, seed=0)[:, 2] > 0).mean() == pytest.approx(0.5, abs=0.15)
    for side, guidance in [(-1, 1), (1, 3)]:
        for trust, committed in [(1, 1), (None, 2)]:  # the default sees a prefix through noise
            prefix = np.full((200, committed, 1), side)
            plans = policy.plan(state, guidance, seed=0, prefix=prefix, trust=trust)
            assert (plans[:, :committed] == side).all() and (side * plans[:, committed:] > 0.5).mean() > 0.95
