import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from toys import Walk, untrained

from cfg_policy import CfgPolicyError
from cfg_policy.evaluation.fleet import open_fleet

# The first process waits in its wave until a worker has begun one, which then lasts for `nap` seconds.
ENVIRONMENT = """
import multiprocessing, os, pathlib, time, toys

class Slow(toys.Walk):
    def __init__(self, nap, fails=False):
        super().__init__()
        self.nap, self.fails = nap, fails
        self.is_worker = multiprocessing.current_process().name != "MainProcess"

    def reset(self, *, seed=None, options=None):
        if seed and self.is_worker:
            pathlib.Path("draft").write_text(str(os.getpid()))
            os.replace("draft", "worker")
            time.sleep(self.nap)
        while seed and not os.path.exists("worker"):
            time.sleep(0.05)
        if seed and self.fails and not self.is_worker:
            raise RuntimeError("The simulator broke.")
        return super().reset(seed=seed)

    def close(self):
        with open("closed", "a") as file:
            file.write(".")
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    Path("slow.py").write_text(ENVIRONMENT)
    untrained().save("policy.safetensors")
    words = [
        "-m",
        "cfg_policy",
        "eval",
        ".",
        "--env=slow:Slow",
        "--parallel=16",
        "--workers=1",
        "--device=cpu",
    ]

    def started(kwargs):
        command = [sys.executable, *words, "--env_kwargs", kwargs]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
        while not Path("worker").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        return process

    return started


def test_a_worker_closes_its_environments(start):
    process = start("{nap: 0}")
    assert "Exception" not in process.communicate(timeout=100)[1] and process.returncode == 0
    assert len(Path("closed").read_text()) == 32


@pytest.mark.parametrize("end", ["error", "ctrl-c", "sigterm"])
def test_a_worker_ends_with_its_parent(start, end):
    process = start(f"{{nap: 1000, fails: {end == 'error'}}}")
    if end == "ctrl-c":
        os.killpg(process.pid, signal.SIGINT)
    elif end == "sigterm":
        process.terminate()
    _, errors = process.communicate(timeout=100)  # the worker holds this pipe open too
    assert ("Traceback" in errors) == (end == "error")
    worker = int(Path("worker").read_text())
    assert not psutil.pid_exists(worker) or psutil.Process(worker).status() == psutil.STATUS_ZOMBIE


def test_an_environment_that_behaves_otherwise_when_made_again_is_refused(monkeypatch):
    with open_fleet("toys:Walk", {}, 2, filmed=False) as fleet:
        remake = fleet.recipe()
    with remake() as again:
        assert again.size == 2
    monkeypatch.setattr(Walk, "gain", 1)
    with pytest.raises(CfgPolicyError, match="another environment"), remake():
        pass
