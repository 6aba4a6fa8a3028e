import json
import subprocess
import sys

import pytest
from toys import TINY_FLAGS, noisy, untrained

from cfg_policy import Policy, open_demos, write_demos
from cfg_policy.training.recipes import bundled_recipes, load_settings

FEW = ["--evaluation.episodes=2", "--evaluation.max_steps=4", "--control.steps=1", "--control.guidance=2"]


def test_record_train_and_eval(command, refusal, tmp_path):
    demos, run, file = tmp_path / "demos.zarr", tmp_path / "run", tmp_path / "results/new.json"
    command("record", "--out", demos, "--episodes", 2)
    assert "already exists" in refusal("record", "--out", demos)
    command("record", "--out", demos, "--episodes", 3, "--overwrite")
    assert (len(open_demos(demos)), open_demos(demos).control_period) == (3, 0.1)

    env = ["--env", "cfg_policy.envs:Rover-v0", "--policy.inputs=[scan, 'odometry[:2]']"]
    assert "6 episodes" in command("train", "--demos", demos, demos, "--out", run, *env, *TINY_FLAGS, *FEW)
    command("eval", run, "--episodes", 2, "--guidance", 2, "{scan: 3}", "--parallel", 1, "--json", file)
    everything, scan = json.loads(file.read_text())
    assert everything == json.loads((run / "results.json").read_text())[0]
    assert scan["guidance"] == {"scan": 3}
    assert list(scan) == [
        "guidance",
        "episodes",
        "success_rate",
        "success_interval",
        "mean_return",
        "mean_max_reward",
        "per_episode",
    ]
    assert scan["per_episode"][1] == {"seed": 1, "success": False, "return": 0, "max_reward": 0, "length": 4}
    assert "guidance 2" in command("eval", run, "--episodes=1", "--control.absent=[scan]", "--runtime=eager")


@pytest.mark.parametrize("recipe", ["pusht", "pusht-pixels"])
def test_push_t_recipes_run_on_the_real_data_and_environment(recipe, command, pusht_demos, tmp_path):
    pytest.importorskip("gym_pusht.envs", exc_type=ImportError, reason="OpenCV needs the system's libGL")
    demos = write_demos(tmp_path / "few.zarr", open_demos(pusht_demos)[:2])
    command(
        "train", recipe, "--demos", demos, "--out", tmp_path / "run", *TINY_FLAGS, "--policy.horizon=16", *FEW
    )
    (result,) = json.loads((tmp_path / "run/results.json").read_text())
    assert [episode["length"] for episode in result["per_episode"]] == [4, 4]


@pytest.mark.parametrize("recipe", bundled_recipes())
def test_every_bundled_recipe_has_data_and_an_environment(recipe):
    settings = load_settings(recipe, {})
    assert settings.env and (settings.download or settings.record)


def test_the_command_line_beats_a_recipe_saved_on_windows(command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_demos("~/mes données.zarr", noisy())
    text = "demos: ~/mes données.zarr\nenv: Nowhere-v0\n"
    text += "optimizer:\n  learning_rate: 1e-3\npolicy:\n  history: 3\n  horizon: 9\n"
    (tmp_path / "recipe.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    command("train", "--out", "~/run", tmp_path / "recipe.yaml", "--env", "null", *TINY_FLAGS)
    spec = Policy.load("~/run").spec
    assert (spec.history, spec.horizon) == (3, 4)
    assert load_settings("~/run/config.yaml", {}).optimizer.learning_rate == 0.001


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--demos", "nowhere.zarr"], "nowhere.zarr: the path does not exist"),
        (["--policy.histroy", "2"], "histroy"),
        (["--steps", "many"], "steps"),
        (["--steps", "0"], "steps must be at least 1"),
        (["--policy.dropout", "2"], "dropout must be between"),
        (["--policy.inputs", "[joints]"], "no key 'joints'"),
        (["--policy.backbone", "cnn"], "'cnn' is not one of"),
        (["--control.replan_every", "99"], "exceeds the horizon"),
        (["--control.guidance", "2", "--policy.dropout", "0"], "never dropped"),
        (["--env", "cfg_policy.envs:Rover-v0"], "lacks ['state']"),
        (["--env", "toys:Walk", "--env_map", "{sate: x}"], "env_map names 'sate'"),
        (["--env", "toys:Walk", "--evaluation.trace", "[0]"], "must be two columns"),
        (["--record.episodes", "0"], "episodes must be at least 1"),
        (["--plugin", "nowhere"], "Cannot import nowhere"),
    ],
)
def test_mistakes_stop_before_training_and_leave_nothing(refusal, store, tmp_path, arguments, cause):
    assert cause in refusal("train", "--demos", store, "--out", tmp_path / "run", *arguments)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("stpes: 3", "stpes"),
        ("policy: {widht: 3}", "widht"),
        ("seed: 1\nsteps:", "steps is empty"),
        ("evaluation:\n  episodes:", "evaluation.episodes is empty"),
        ("- a", "key: value"),
        ("a: [", "recipe"),
        ("", "no demonstrations"),
    ],
)
def test_bad_recipes(refusal, tmp_path, text, cause):
    (tmp_path / "recipe.yaml").write_text(text)
    assert cause in refusal("train", tmp_path / "recipe.yaml")


def test_eval_ignores_a_config_that_is_not_ours_and_checks_its_map(command, refusal, tmp_path):
    untrained().save(tmp_path)
    (tmp_path / "config.yaml").write_text("robot: mine")
    arguments = ["eval", tmp_path, "--episodes=1", "--runtime=eager"]
    assert "Name one with --env" in refusal(*arguments)
    assert "success 100.0%" in command(*arguments, "--env=toys:Walk")
    assert "env_map names 'sate'" in refusal(*arguments, "--env=toys:Walk", "--env_map={sate: x}")


def test_wrong_names(refusal, tmp_path):
    assert "'quickstart'" in refusal("train", "quickstrat")
    assert "no policy file" in refusal("eval", tmp_path)


def test_a_missing_extra_prints_its_install_command(refusal, store, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gym_pusht", None)
    monkeypatch.setattr("gymnasium.registry", {})
    message = refusal("train", "pusht", "--demos", store, "--out", tmp_path / "run")
    assert 'pip install "gym-pusht>=0.1.8" "pymunk<7"' in message


@pytest.mark.parametrize("arguments", [[], ["train"], ["eval"], ["record"]])
def test_help_loads_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "cfg_policy", *arguments, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("usage: cfg-policy") and " torch\n" not in done.stderr
