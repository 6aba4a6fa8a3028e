import json
from functools import partial

import pytest
import torch
from toys import TINY, Walk, noisy, ramps

from cfg_policy import CfgPolicyError, Policy, train, write_demos
from cfg_policy.settings import SELECTION_SEED
from cfg_policy.training.recipes import load_settings

tiny = partial(train, policy=TINY, batch_size=16, steps=3, control={"steps": 1})
FEW = {"episodes": 4, "selection_episodes": 3, "guidance": [0, 2]}


def test_guidance_is_chosen_on_some_seeds_stored_and_reported_on_others(tmp_path):
    run = tiny(demos=noisy(state=(2,), unobservable=(9,)), env=Walk, out=tmp_path, evaluation=FEW)
    chosen = max(run.sweep, key=lambda result: result.mean_max_reward)
    policy = Policy.load(tmp_path)
    assert policy.control.guidance == run.result.guidance == chosen.guidance
    assert [episode.seed - SELECTION_SEED for episode in chosen.per_episode] == [0, 1, 2]
    assert [episode.seed for episode in run.result.per_episode] == [0, 1, 2, 3]
    assert policy.spec.names == ["state"] and policy.action_bounds == ([-1, -1], [1, 1])


def test_an_earlier_run_is_safe_unless_overwritten(store, tmp_path):
    run = partial(tiny, demos=store, out=tmp_path)
    weights = run().policy.state_dict()
    (tmp_path / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    for options, cause in [
        ({}, "already holds a run"),
        ({"resume": True, "seed": 1}, "seed was 0, and is now 1"),
        ({"resume": True, "demos": ramps([5])}, "demonstrations differ"),
        ({"overwrite": True, "policy": {"inputs": ["typo"]}}, "no key 'typo'"),
        ({"overwrite": True, "demos": None, "record": {"episodes": 1}}, r"holds \['demos.zarr'\]"),
    ]:
        with pytest.raises(CfgPolicyError, match=cause):
            run(**options)
    assert before == {path: path.read_bytes() for path in before}
    torch.testing.assert_close(run(resume=True).policy.state_dict(), weights, atol=0, rtol=0)
    run(overwrite=True, seed=1)
    assert not torch.equal(Policy.load(tmp_path).network.nulls[0], weights["network.nulls.0"])
    assert (tmp_path / "notes.txt").exists() and store.exists()


def test_the_stored_config_repeats_the_run(store, tmp_path):
    first = tiny(
        demos=store, out=tmp_path / "a", seed=3, trainer={"accelerator": "cpu"}, **{"policy.history": 1}
    )
    second = train(first.folder / "config.yaml", out=tmp_path / "b")
    assert second.policy.spec.history == 1
    torch.testing.assert_close(second.policy.state_dict(), first.policy.state_dict(), atol=0, rtol=0)
    assert json.loads((second.folder / "metrics.jsonl").read_text().splitlines()[0])["step"] == 3


def test_divergence_is_an_error_and_no_policy(store, tmp_path):
    with pytest.raises(CfgPolicyError, match="diverged"):
        tiny(demos=store, out=tmp_path / "run", optimizer={"learning_rate": 1e30})
    assert not (tmp_path / "run/policy.safetensors").exists()


def test_sets_of_different_rates_are_not_mixed(tmp_path):
    paths = [write_demos(tmp_path / f"{period}", ramps(), control_period=period) for period in (0.1, 0.02)]
    with pytest.raises(CfgPolicyError, match="different control periods"):
        tiny(demos=paths, out=tmp_path / "run")


def test_a_bare_resume_goes_on_with_the_stored_settings_and_drops_stale_results(
    store, tmp_path, command, refusal
):
    out = tmp_path / "run"
    tiny(demos=store, env=Walk, out=out, evaluation={"episodes": 1, "guidance": []})
    assert (out / "results.json").exists()
    assert "already made 3" in refusal("train", "--out", out, "--resume", "--steps=2")
    assert "Resuming from step 3" in command("train", "--out", out, "--resume", "--steps=5")
    assert Policy.load(out).spec.horizon == 4 and not (out / "results.json").exists()


def test_actions_in_other_units_than_the_environments_are_refused(tmp_path):
    with pytest.raises(CfgPolicyError, match="same units"):
        tiny(demos=ramps()[1:], env=Walk, out=tmp_path)


def test_a_broken_renderer_costs_only_the_videos_and_unused_keys_are_named(tmp_path, capsys):
    class Screenless(Walk):
        render_mode = "rgb_array"

        def render(self):
            raise RuntimeError("no display")

    run = tiny(demos=noisy(state=(2,), extra=(5,)), env=Screenless, out=tmp_path, evaluation=FEW)
    assert (run.result.episodes, run.result.videos) == (4, [])
    printed = capsys.readouterr().out
    assert "no display" in printed and "Not used: extra" in printed


@pytest.mark.parametrize("backbone", ["gated", "mlp", "unet", "transformer"])
@pytest.mark.parametrize("recipe", [None, "pusht"])
def test_a_backbone_gets_its_own_default_size(recipe, backbone):
    policy = load_settings(recipe, {"policy.backbone": backbone}).policy
    assert (policy.width, policy.depth) == ((160, 10) if backbone == "gated" else (256, 4))
