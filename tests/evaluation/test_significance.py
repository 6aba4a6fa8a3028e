import numpy as np
import pytest
from scipy import stats

from cfg_policy.evaluation.results import wilson_interval
from cfg_policy.evaluation.significance import difference_of, holm, mean_of

TRIALS = 1500


def alarms(draw, paired):
    rng = np.random.default_rng(0)
    return np.mean([difference_of(*draw(rng), paired).p < 0.05 for _ in range(TRIALS)])


@pytest.mark.parametrize("paired", [False, True])
def test_one_policy_on_other_episodes_differs_in_one_comparison_of_twenty(paired):
    def draw(rng):
        ease = rng.beta(4, 1, (1 if paired else 2, 1, 200))
        return (rng.random((2, 1, 200)) < ease).astype(float)

    assert alarms(draw, paired) == pytest.approx(0.05, abs=0.015)


@pytest.mark.parametrize("seed_spread", [0, 0.05])
def test_three_training_seeds_are_not_1500_trials(seed_spread):
    def draw(rng):
        return (rng.random((2, 3, 500)) < 0.7 + rng.normal(0, seed_spread, (2, 3, 1))).astype(float)

    assert alarms(draw, True) < 0.065


def test_single_runs_get_the_textbook_tests():
    new, old = np.random.default_rng(0).normal(size=(2, 1, 30))
    assert difference_of(new, old, True).p == pytest.approx(stats.ttest_rel(new[0], old[0]).pvalue)
    assert difference_of(new, old, False).p == pytest.approx(
        stats.ttest_ind(new[0], old[0], equal_var=False).pvalue
    )
    assert mean_of((new > 0) * 1.0, True)[1:3] == pytest.approx(wilson_interval((new > 0).sum(), 30))
    assert difference_of(np.ones((1, 3)), np.zeros((1, 3)), True).p == 0.25
    assert holm([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])


def test_equal_outcomes_in_few_episodes_leave_the_difference_uncertain():
    failures = np.zeros((2, 6))
    assert difference_of(failures, failures, True, is_rate=True) == pytest.approx(
        (0, -0.39, 0.39, 1), abs=1e-3
    )
