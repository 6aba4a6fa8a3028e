import pytest

from cfg_policy.evaluation.results import Result, Rollout, Z, best, wilson_interval


@pytest.mark.parametrize(("successes", "trials"), [(0, 10), (1, 3), (81, 263), (500, 500)])
def test_wilson_bounds_are_where_the_score_test_just_rejects(successes, trials):
    low, high = wilson_interval(successes, trials)
    assert 0 <= low <= successes / trials <= high <= 1 and low < high
    for bound in (low, high):
        assert (successes / trials - bound) ** 2 == pytest.approx(Z**2 * bound * (1 - bound) / trials)


def test_the_choice_is_by_success_then_least_guidance_or_else_by_return():
    def result(guidance, success, total):
        return Result(guidance, [Rollout(0, success, total, max_reward=1)])

    assert best([result(1, False, 9), result(3, True, 5), result(2, True, 0)]).guidance == 2
    assert best([result(1, None, 0), result({"goal": 3}, None, 5)]).guidance == {"goal": 3}
