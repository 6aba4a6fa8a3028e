import json
import shlex
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from toys import TINY_FLAGS

BIN = Path(sys.executable).parent


def run_command(*arguments, **options):
    arguments = [BIN / "cfg-policy", *map(str, arguments)]
    return subprocess.run(
        arguments, capture_output=True, text=True, check=True, timeout=200, **options
    ).stdout


def offline_run(printed):
    (folder,) = shlex.split(printed.split("wandb sync ")[1].splitlines()[0])
    return Path(folder)


@pytest.fixture(autouse=True)
def as_a_user(monkeypatch):
    monkeypatch.delenv("WANDB_MODE")


def test_quickstart_without_a_login_leaves_a_whole_offline_run(tmp_path):
    folder = tmp_path / "my run"
    small = [
        "--record.episodes=3",
        "--control.steps=1",
        "--evaluation.episodes=2",
        "--evaluation.max_steps=5",
    ]
    sweep = ["--evaluation.selection_episodes=2", "--evaluation.guidance=[{goal: 2}, {goal: 3}]"]
    printed = run_command(
        "train",
        "quickstart",
        "--out",
        folder,
        *TINY_FLAGS,
        "--policy.horizon=16",
        *small,
        *sweep,
        cwd=tmp_path,
    )

    assert {path.name for path in folder.iterdir()} == {
        *("policy.safetensors", "config.yaml", "checkpoints", "demos.zarr", "metrics.jsonl", "wandb"),
        *("results.json", "sweep.json", "sweep.png", "trajectories.png", "videos"),
    }
    assert list(tmp_path.iterdir()) == [folder]
    losses, rollouts = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    run = offline_run(printed)
    logged = json.loads(subprocess.check_output([BIN / "wandb", "leet", "summary", run]))
    assert (logged["config"]["steps"], logged["config"]["policy"]["width"], logged["exit_code"]) == (3, 32, 0)
    for name, value in (losses | rollouts).items():
        assert logged["history_keys"][name]["last"] == pytest.approx(value)
    assert {"train/loss", "eval/success_rate"} < logged["history_keys"].keys()
    assert {path.suffix for path in (run / "files/media").rglob("*.*")} == {".mp4", ".png", ".json"}
    (table,) = (run / "files/media").rglob("*.table.json")
    assert [row[0] for row in json.loads(table.read_text())["data"]] == ["goal 2", "goal 3"]


def test_a_logged_in_user_goes_online_and_a_refusal_does_not_cost_the_run(store, tmp_path, monkeypatch):
    credentials = []

    class Refusing(BaseHTTPRequestHandler):
        def do_POST(self):
            credentials.append(self.headers["Authorization"])
            self.send_error(401)

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        printed = run_command("train", "--demos", store, "--out", tmp_path / "run", *TINY_FLAGS)
        server.shutdown()
    assert any(credentials) and "goes on offline" in printed
    assert offline_run(printed).is_dir() and (tmp_path / "run/policy.safetensors").exists()
