import json

import numpy as np
import pytest
from toys import TINY_FLAGS, ramps, trained, untrained

from cfg_policy import CfgPolicyError, Episode, evaluate_offline, write_demos
from cfg_policy.control.runtimes import LocalPlanner


def planning(monkeypatch, slope):
    """Every plan goes on from the newest state at this slope."""
    monkeypatch.setattr(
        LocalPlanner,
        "__call__",
        lambda _, request: request.values[0][:, -1:] + slope * np.arange(4, dtype=np.float32)[:, None],
    )


def test_errors_and_baselines_have_their_closed_forms(monkeypatch):
    planning(monkeypatch, 0.5)
    report = evaluate_offline(untrained(ramps([20])), ramps([20, 12, 1])[1:])
    assert report.errors["policy"][:, 0].tolist() == [0, 0.5, 1, 1.5]
    assert report.errors["hold still"][:, 1].tolist() == [1, 2, 3, 4]
    # Only at step 1 is there no velocity to go by.
    assert report.errors["constant velocity"][:, 0] == pytest.approx([1 / 11, 2 / 10, 3 / 9, 4 / 8])
    assert report.overall(report.errors["policy"]) == pytest.approx(0.75 / 19)
    assert report.held_out and report.growth["state"] > 10 and not report.warnings


def test_a_policy_that_stays_at_the_start_is_exposed(monkeypatch):
    planning(monkeypatch, 0)
    report = evaluate_offline(untrained(ramps([20])), ramps([20]))
    assert report.leaves_start == {"policy": 0, "recorded": 1}
    assert "ALL SEEN IN TRAINING" in str(report) and "stay at the starting pose" in str(report)


def test_shuffling_exposes_the_sensor_that_is_ignored():
    rng = np.random.default_rng(0)
    episodes = [
        Episode({"told": x, "noise": rng.normal(size=x.shape)}, 2 * x) for x in rng.normal(size=(60, 100, 1))
    ]
    policy = trained(episodes[:56], 150, 128, horizon=1, history=1)
    report = evaluate_offline(policy, episodes)
    assert (
        report.names == [f"episode {number}" for number in range(56, 60)]
        and len(report.seen_in_training) == 56
    )
    assert report.growth["told"] > 3 and report.growth["noise"] == pytest.approx(1, abs=0.1)


def test_eval_repeats_the_report_that_ends_training(command, refusal, tmp_path):
    renamed = [Episode({"q": e.observations["state"] + 0.5}, e.actions) for e in ramps([21] * 4)]
    path, run = write_demos(tmp_path / "set", renamed, control_period=0.1), tmp_path / "run"
    view = ["--data.rename={q: state}", "--data.stride=2", "--policy.action_kind=position"]
    assert "(held out of training)" in command("train", "--demos", path, "--out", run, *view, *TINY_FLAGS)
    assert "validation/loss" in (run / "metrics.jsonl").read_text() and (run / "offline.png").exists()
    alone = (run / "policy.safetensors").rename(tmp_path / "alone.safetensors")
    command(
        "eval", alone, "--demos", path, "--json", tmp_path / "found.json", "--out", tmp_path / "plans.png"
    )
    (found,) = json.loads((tmp_path / "found.json").read_text())
    assert [found] == json.loads((run / "offline.json").read_text()) and (tmp_path / "plans.png").exists()
    assert (found["episodes"], len(found["seen_in_training"])) == (1, 3)
    assert "acts every 0.2 s" in refusal("eval", alone, "--demos", path, "--data.stride=1")
    assert "not both" in refusal("eval", alone, "--demos", path, "--env", "toys:Walk")


def test_columns_in_another_order_are_refused(tmp_path):
    first, second = (
        write_demos(tmp_path / "".join(n), ramps(), {"action": n}) for n in (["a", "b"], ["b", "a"])
    )
    with pytest.raises(CfgPolicyError, match=r"are \['b', 'a'\] here"):
        evaluate_offline(untrained(first), second)
