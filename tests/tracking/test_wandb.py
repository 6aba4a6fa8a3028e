import json
import shlex
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import wandb
import yaml
from toys import TINY_FLAGS, noisy
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from cfg_policy import write_demos
from cfg_policy.training.recipes import BUNDLED

BIN = Path(sys.executable).parent


def run_command(*arguments, **options):
    arguments = [BIN / "cfg-policy", *map(str, arguments)]
    return subprocess.run(
        arguments, capture_output=True, text=True, check=True, timeout=200, **options
    ).stdout


def offline_run(printed):
    (folder,) = shlex.split(printed.split("wandb sync ")[1].splitlines()[0])
    return Path(folder)


def records(run, kind):
    """W&B's log is in LevelDB's format: blocks of 32 KiB, cut into pieces that each have a 7-byte head."""
    (file,) = run.glob("*.wandb")
    content, place, pieces, found = file.read_bytes(), 7, b"", []
    while place + 7 <= len(content):
        length, part = struct.unpack_from("<HB", content, place + 4)
        pieces += content[place + 7 : place + 7 + length]
        place += 7 + length
        place += -place % 32768 if -place % 32768 < 7 else 0
        if part in (1, 4):
            found.append(Record.FromString(pieces))
            pieces = b""
    return [record for record in found if record.WhichOneof("record_type") == kind]


def history(run, name):
    rows = [
        {item.key or item.nested_key[0]: item.value_json for item in r.history.item}
        for r in records(run, "history")
    ]
    return [(int(row["step"]), json.loads(row[name])) for row in rows if name in row]


def table(run, name):
    (file,) = (run / "files/media/table").glob(f"{name}_*.table.json")
    content = json.loads(file.read_text())
    return [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]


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

    assert {path.name for path in folder.glob("[!.]*")} == {
        *("policy.safetensors", "config.yaml", "checkpoints", "demos.zarr", "metrics.jsonl", "wandb"),
        *("run.json", "results.json", "sweep.json", "sweep.png", "trajectories.png", "videos"),
    }
    assert list(tmp_path.iterdir()) == [folder]
    losses, rollouts = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    run = offline_run(printed)
    logged = json.loads(subprocess.check_output([BIN / "wandb", "leet", "summary", run]))
    assert (logged["config"]["steps"], logged["config"]["policy/width"], logged["exit_code"]) == (3, 32, 0)
    for name, value in (losses | rollouts).items():
        assert logged["history_keys"][name]["last"] == pytest.approx(value)
    assert {"train/loss", "eval/success_rate"} < logged["history_keys"].keys()
    assert {path.suffix for path in (run / "files/media").rglob("*.*")} == {".mp4", ".png", ".json"}
    assert [row["guidance"] for row in table(run, "sweep/table")] == ["goal 2", "goal 3"]
    assert [row["seed"] for row in table(run, "eval/per_episode")] == [0, 1]
    assert (run / "files/cfg-policy/results.json").read_text() == (folder / "results.json").read_text()
    (artifact,) = [record.artifact for record in records(run, "artifact") if record.artifact.type == "model"]
    assert json.loads(artifact.metadata)["data_fingerprint"] == logged["config"]["data_fingerprint"]
    assert [entry.size for entry in artifact.manifest.contents] == [
        (folder / "policy.safetensors").stat().st_size
    ]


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


SESSION = """
from cfg_policy import DemoDataModule, improve, train
from cfg_policy.cli.main import main

options = dict(demos="set", env="toys:Walk", steps=6, batch_size=8, policy=dict(width=32, depth=1, horizon=4))
options |= dict(control=dict(steps=1, guidance=1), evaluation=dict(episodes=3))
options |= dict(trainer=dict(log_every=1, checkpoint_every=3))
batch = DemoDataModule.batch
DemoDataModule.batch = lambda self, number, rank: batch(self, number + 0 // (5 - number), rank)
try:
    train(out="a", **options)
except ZeroDivisionError:
    DemoDataModule.batch = batch
train(out="b", seed=1, **options)
train(out="a", resume=True, **options)
main(["eval", "b", "--guidance", "0", "1", "--episodes=2", "--runtime=eager"])
improve("b", "c", rounds=1, episodes=3, steps=2, selection_episodes=2, guidance=[1])
main(["compare", "a", "b", "c", "--log", "--latency=false"])
"""


def test_what_train_resume_eval_improve_and_compare_leave_in_wandb(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    write_demos(tmp_path / "set", noisy())
    subprocess.run([sys.executable, "-c", SESSION], cwd=tmp_path, check=True, timeout=200)
    # By when they ended: their names have only whole seconds.
    files = sorted(tmp_path.glob("**/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns)
    folders = [file.parent for file in files]
    cut, other, resumed, judged, improved, compared = folders
    runs = {folder: records(folder, "run")[0].run for folder in folders}
    assert [run.job_type for run in runs.values()] == ["train"] * 3 + ["eval", "improve", "compare"]
    assert runs[cut].run_id == runs[resumed].run_id and len({run.run_id for run in runs.values()}) == 5
    assert len({runs[folder].run_group for folder in (cut, resumed, other, judged)}) == 1
    assert [step for run in (cut, resumed) for step, _ in history(run, "train/loss")] == [1, 2, 3, 4, 5, 6]
    for folder in (judged, improved):
        config = {item.key: item.value_json for item in runs[folder].config.update}
        assert runs[other].run_id in config["trained_by"]
    assert [row["guidance"] for row in table(judged, "sweep/table")] == ["0", "1"]
    assert history(improved, "improve/round") == [(2, 1)]
    assert [row["seeds"] for row in table(compared, "compare/table")] == [2, 1]


def test_a_broken_wandb_costs_nothing_else(command, store, tmp_path, monkeypatch):
    monkeypatch.setattr(wandb, "init", lambda **_: 1 / 0)
    assert "W&B failed" in command(
        "train", "--demos", store, "--out", tmp_path / "run", "--wandb.mode=offline", *TINY_FLAGS
    )
    assert (tmp_path / "run/offline.json").exists()


def test_the_sweep_file_makes_a_command_that_we_accept(command, tmp_path):
    sweep = yaml.safe_load((BUNDLED / "sweeps/dropout.yaml").read_text())
    chosen = {
        name: {"value": about.get("value") or about["values"][-1]}
        for name, about in sweep["parameters"].items()
    }
    flags = create_sweep_command_args({"args": chosen})["args"]
    assert sweep["command"][1] == "cfg-policy" and sweep["command"][-1] == "${args}"
    small = [
        "--record.episodes=12",
        "--evaluation={episodes: 1, max_steps: 2, videos: 0, trace: null}",
        "--control.steps=1",
    ]
    command(*sweep["command"][2:-1], *flags, *TINY_FLAGS, *small, "--wandb.mode=disabled", "--out", tmp_path)
    assert sweep["metric"]["name"] in (tmp_path / "metrics.jsonl").read_text()
