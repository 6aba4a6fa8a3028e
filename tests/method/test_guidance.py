import pytest

from cfg_policy.method.guidance import pass_weights

NONE, A, B = frozenset(), frozenset("a"), frozenset("b")


@pytest.mark.parametrize(
    ("scales", "absent", "weights"),
    [
        ({A: 1}, NONE, {NONE: 1}),
        ({A: 0}, NONE, {A: 1}),
        ({A: 3}, NONE, {NONE: 3, A: -2}),
        ({A: 3, B: 1.5}, NONE, {NONE: 3.5, A: -2, B: -0.5}),
        ({A: 2}, B, {B: 2, A | B: -1}),
        ({A: 2, A | B: 2}, B, {B: 3, A | B: -2}),
    ],
)
def test_weights_follow_the_formula_and_unused_passes_are_left_out(scales, absent, weights):
    assert pass_weights(scales, absent) == weights
