import threading
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from recorders import painted
from toys import TINY_FLAGS, ramps, untrained

from cfg_policy import CfgPolicyError, Controller, Episode, RealTimeController, dry_run, write_demos
from cfg_policy.control.safety import limit_step

RELATIVE = untrained(ramps([300]), horizon=12, relative={"action": "state"})


class Bench:
    """A fake clock, and a planner that takes `latency` ticks to go on from its observation at `slope`."""

    def __init__(self, policy=RELATIVE, latency=1, slope=1.0, **options):
        self.tick, self.latency, self.slope, self.period = 0, latency, slope, 0.1
        self.waiting, self.requests = [], []
        self.controller = RealTimeController(
            policy, runtime="eager", clock=lambda: self.tick * self.period, **options
        )
        self.controller.plans.runtime = self.plan
        self.controller._worker = self

    def plan(self, arguments):
        _, _, prefix, (committed,), state = arguments
        self.requests.append((state[0, :, 0].tolist(), prefix[0, :committed, 0].tolist()))
        return (state[:, -1:] + self.slope * np.arange(12)[:, None]).astype(np.float32)

    def submit(self, work):
        self.waiting.append((self.tick + self.latency, future := Future(), work))
        if self.controller._last is None:
            future.set_result(self.waiting.pop()[2]())
        return future

    def run(self, ticks):
        actions = []
        for _ in range(ticks):
            for _, future, work in [job for job in self.waiting if job[0] == self.tick]:
                if not future.cancelled():
                    future.set_result(work())
            actions.append(self.controller.act(np.full(2, self.tick))[0].item())
            self.tick += 1
        return actions


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=6), st.integers(1, 6), st.integers(0, 1))
def test_under_any_latency_each_tick_gets_its_own_action_and_history_is_consecutive(latencies, every, lead):
    bench, actions = Bench(replan_every=every, lead=lead), []
    for latency in latencies:
        bench.latency = latency
        actions += bench.run(8)
    assert actions == [tick + lead for tick in range(len(actions))]
    assert all(history[1] - history[0] == 1 for history, _ in bench.requests[1:])
    assert all(prefix == [now + i for i in range(len(prefix))] for (_, now), prefix in bench.requests)
    assert bench.controller.statistics.underruns == 0


def test_the_delay_is_measured_and_committed_to():
    bench = Bench(latency=3, replan_every=4, commit=0)
    bench.run(20)
    assert [len(prefix) for _, prefix in bench.requests] == [0, 1, 3, 3, 3]
    statistics = bench.controller.statistics
    assert (statistics.ticks, statistics.plans, statistics.late_plans) == (20, 5, 1)
    assert statistics.latencies[-1] == pytest.approx(0.3)


def test_a_simulated_delay_with_relative_actions_keeps_the_old_plans_actions():
    policy, state = untrained(ramps([300]), horizon=12, relative={"action": "state"}), np.full(2, 100.0)
    for continuity in (True, False):
        controller = Controller(policy, replan_every=4, delay=3, runtime="eager", continuity=continuity)
        actions = [controller.act(state)]
        first = controller.chunks[0]
        actions += [controller.act(state + tick) for tick in range(1, 8)]
        np.testing.assert_array_equal(actions[:7], first[:7])
        assert (actions[7] != first[7]).all()


def test_a_delay_longer_than_the_horizon_can_be_simulated():
    controller = Controller(untrained(action_kind="velocity"), delay=9, runtime="eager")
    assert np.array([controller.act([0, 0]) for _ in range(30)]).any(1).tolist() == [True] * 4 + [False] * 26


@pytest.mark.parametrize(("kind", "rest"), [("position", 11), ("velocity", 0), ("delta", 0)])
def test_when_plans_run_out_the_robot_rests_and_then_control_stops(kind, rest):
    bench = Bench(untrained(ramps([300]), horizon=12), latency=99, action_kind=kind, patience=0.35)
    assert bench.run(16) == [*range(12), *[rest] * 4] and bench.controller.statistics.underruns == 4
    with pytest.raises(CfgPolicyError, match=r"No plan came in time for 0\.35 s"):
        bench.run(1)
    with pytest.raises(CfgPolicyError, match="Call reset"):
        bench.run(1)
    bench.controller.reset()
    assert bench.run(2) == [16, 17]


def test_with_an_undeclared_kind_nothing_is_safe():
    bench = Bench(untrained(ramps([300]), horizon=12), latency=99)
    bench.run(12)
    with pytest.raises(CfgPolicyError, match="undeclared action_kind"):
        bench.run(1)


def test_after_an_underrun_the_robot_catches_up_at_the_demonstrated_speed():
    bench = Bench(latency=8)
    assert bench.run(17) == [*range(12), 11, 11, 12, 13, 14]


def test_a_plan_begun_before_reset_is_never_used_and_act_does_not_wait():
    controller, release = RealTimeController(RELATIVE, replan_every=1, runtime="eager"), threading.Event()

    def plan(arguments):
        state = arguments[-1]
        if state[0, -1, 0] == 1:
            assert release.wait(10)
        return state[:, -1:].repeat(12, 1)

    controller.plans.runtime = plan
    with controller:
        assert [controller.act([t, t])[0] for t in range(4)] == [0] * 4
        controller.reset()
        release.set()
        assert [controller.act([50, 50])[0] for _ in range(4)] == [50] * 4


def test_the_planners_exception_reaches_the_caller():
    with RealTimeController(RELATIVE, replan_every=1, runtime="eager") as controller:
        controller.act([0, 0])
        controller.plans.runtime = lambda _: 1 / 0
        controller.act([0, 0])
        controller._pending.exception(10)
        with pytest.raises(ZeroDivisionError):
            controller.act([0, 0])


def test_steps_are_limited_to_the_demonstrated_ones_unless_asked():
    assert Bench(slope=5).run(4) == [0, 1, 2, 3] and Bench(slope=5, limit_steps=False).run(2) == [0, 5]


@pytest.mark.parametrize(
    ("last", "wanted", "limited"), [(179, -179, -179), (179, -170, -178), (170, -179, 173)]
)
def test_a_limited_angle_goes_the_short_way(last, wanted, limited):
    spec = untrained([Episode({"x": np.zeros(3)}, [0.0, 1, 2])], rotations={"action": "degrees"}).spec
    assert limit_step(*np.float32([[wanted], [last], [3]]), spec) == pytest.approx(limited)


def test_other_units_are_refused_and_a_drift_warns_once(capsys):
    controller = Bench().controller
    with pytest.raises(CfgPolicyError, match=r"has 700 in column 1.*units"):
        controller.act([5, 700])
    controller.act([5, 350])
    controller.act([5, 900])
    assert capsys.readouterr().out.count("Warning: 'state' has") == 1
    assert Bench(check_range=False).controller.act([5, 700])[1] == 700


@pytest.mark.parametrize(
    ("period", "outcome"), [(0.1, ""), (0.12, "Warning"), (0.02, "refused"), (0.3, "refused")]
)
def test_the_tick_rate_must_be_the_datas(period, outcome, capsys):
    policy = untrained(ramps([300]), horizon=12, action_kind="position")
    policy.spec = replace(policy.spec, control_period=0.1)
    bench = Bench(policy)
    bench.period = period
    if outcome == "refused":
        with pytest.raises(CfgPolicyError, match="demonstrations ran at 10 Hz"):
            bench.run(12)
    else:
        bench.run(40)
        assert capsys.readouterr().out.count("Warning") == bool(outcome)


def test_a_dry_run_draws_live_beside_training_frames(command, tmp_path):
    episodes = [
        Episode(e.observations | {"top": [painted(t) for t in range(20)]}, e.actions + 0.5) for e in ramps()
    ]
    demos, run = write_demos(tmp_path / "set", episodes), tmp_path / "run"
    command("train", "--demos", demos, "--out", run, *TINY_FLAGS)
    live = {"state": [5, 5], "top": painted(99)}
    assert dry_run(run, live, tmp_path / "a.png").shape == (4, 2)
    (run / "frames.npz").unlink()
    with pytest.raises(CfgPolicyError, match="demos=PATH"):
        dry_run(run, live, tmp_path / "b.png")
    with pytest.raises(CfgPolicyError, match="units"):
        dry_run(run, live | {"state": [5, 5000]}, tmp_path / "b.png", demos)
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()


def test_one_slow_plan_commits_no_actions_that_were_never_planned():
    bench = Bench(replan_every=1, latency=9)
    actions = bench.run(2)
    bench.latency = 1
    assert actions + bench.run(25) == list(range(27))
    assert all(prefix == [now + i for i in range(len(prefix))] for (_, now), prefix in bench.requests)


def test_a_trained_kind_stands_and_a_long_gap_needs_a_reset():
    policy = untrained(ramps([300]), horizon=12, action_kind={"action[0]": "velocity"})
    bench = Bench(policy, latency=99, action_kind="position")
    assert bench.run(13)[-1] == 0
    bench.tick += 600
    with pytest.raises(CfgPolicyError, match=r"not called for 60\.1 s"):
        bench.run(1)
