import json
import math
import os
import resource
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from toys import TINY, TINY_FLAGS, Walk, histories, noisy, ramps

from cfg_policy import CfgPolicyError, DemoDataModule, Episode, Policy, PolicyModule, train, write_demos
from cfg_policy.training import devices

tiny = partial(train, policy=TINY, batch_size=16, steps=3, control={"steps": 1})


def before_batch(monkeypatch, wanted, act):
    batch = DemoDataModule.batch
    monkeypatch.setattr(
        DemoDataModule,
        "batch",
        lambda self, number, rank: (number == wanted and act(), batch(self, number, rank))[1],
    )


def saved(folder):
    return torch.load(folder / "checkpoints/last.ckpt")


@pytest.mark.parametrize("stop", ["crash", signal.SIGTERM, signal.SIGINT])
def test_an_interrupted_run_resumes_bit_for_bit(tmp_path, monkeypatch, capsys, stop):
    trainer = {"accelerator": "cpu", "checkpoint_every": 7 if stop == "crash" else 100, "log_every": 3}
    shape = TINY | {"width": 64, "input_noise": 0.1}
    run = partial(tiny, demos=noisy(state=(2,), camera=(16, 16, 3)), policy=shape, steps=20, trainer=trainer)
    run(out=tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises((ZeroDivisionError, SystemExit)) as failure:
        before_batch(
            patch,
            10 if stop == "crash" else 6,
            lambda: 1 / 0 if stop == "crash" else os.kill(os.getpid(), stop),
        )
        run(out=tmp_path / "broken", resume=True)
    assert stop == "crash" or failure.value.code == 128 + stop
    assert (
        "Resuming" not in capsys.readouterr().out
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    run(out=tmp_path / "broken", resume=True)
    assert "Resuming from step 7\n" in capsys.readouterr().out
    torch.testing.assert_close(
        *(saved(tmp_path / name)["state_dict"] for name in ("broken", "whole")), atol=0, rtol=0
    )
    assert (tmp_path / "broken/metrics.jsonl").read_text() == (tmp_path / "whole/metrics.jsonl").read_text()


def test_a_full_disk_leaves_the_previous_checkpoint(store, tmp_path, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    run = partial(tiny, demos=store, out=tmp_path / "run", steps=6, trainer={"checkpoint_every": 2})
    with (
        monkeypatch.context() as patch,
        pytest.raises(CfgPolicyError, match=r"Cannot write .*last.ckpt: File too large"),
    ):
        before_batch(patch, 3, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1])))
        try:
            run()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (
        saved(tmp_path / "run")["global_step"] == 2
        and len(list((tmp_path / "run/checkpoints").iterdir())) == 1
    )
    assert run(resume=True).offline


def test_a_loss_that_is_not_finite_stops_the_run_and_spares_the_checkpoint(store, tmp_path, monkeypatch):
    losses = PolicyModule.losses
    monkeypatch.setattr(
        PolicyModule,
        "losses",
        lambda m, b: {"loss": losses(m, b)["loss"] * (math.nan if m.global_step == 5 else 1)},
    )
    with pytest.raises(CfgPolicyError, match="diverged by step 6"):
        tiny(demos=store, out=tmp_path / "run", steps=99, trainer={"checkpoint_every": 4, "log_every": 2})
    assert (
        saved(tmp_path / "run")["global_step"] == 4
        and "NaN" not in (tmp_path / "run/metrics.jsonl").read_text()
    )


def test_two_runs_cannot_share_a_folder(store, tmp_path, monkeypatch):
    refused = []

    def intrude():
        with pytest.raises(CfgPolicyError, match="Another process is using") as error:
            tiny(demos=store, out=tmp_path / "run", overwrite=True)
        refused.append(error)

    before_batch(monkeypatch, 1, intrude)
    assert tiny(demos=store, out=tmp_path / "run").offline and refused


def test_a_crashing_environment_does_not_cost_the_policy(tmp_path):
    class Broken(Walk):
        def step(self, action):
            raise RuntimeError("the simulator fell over")

    run = partial(tiny, demos=noisy(), out=tmp_path, evaluation={"episodes": 2, "guidance": []})
    with pytest.raises(CfgPolicyError, match=r"The policy is saved.*fell over"):
        run(env=Broken)
    weights = Policy.load(tmp_path).state_dict()
    torch.testing.assert_close(run(env=Walk, resume=True).policy.state_dict(), weights, atol=0, rtol=0)


def test_changed_data_is_named(tmp_path):
    episodes = noisy(state=(2,), force=(1,))
    tiny(demos=episodes, out=tmp_path)
    episodes[2].observations["force"][3] += 1
    with pytest.raises(CfgPolicyError, match="differ from the checkpoint's, in 'force'"):
        tiny(demos=episodes, out=tmp_path, resume=True)


@pytest.mark.parametrize("backbone", ["gated", "unet"])
def test_fine_tuning_starts_as_the_same_policy_on_data_of_another_scale_with_more_labels(
    tmp_path, command, backbone
):
    old = noisy(state=(2,), label=())
    source = tiny(demos=old, out=tmp_path / "old", policy=TINY | {"backbone": backbone}, validation=0).policy
    new = [
        Episode(
            {
                "state": 3 * e.observations["state"],
                "label": e.observations["label"] - 1,
                "more": e.actions**2,
            },
            9 * e.actions,
        )
        for e in old
    ]
    inputs, path = "--policy.inputs=[state, label, more]", write_demos(tmp_path / "new", new)
    train = [
        "train",
        "--init",
        tmp_path / "old",
        "--demos",
        path,
        "--out",
        tmp_path / "tuned",
        inputs,
        "--batch_size=8",
    ]
    command(*train, "--steps=1", "--optimizer.learning_rate=0")
    tuned, seen = (
        Policy.load(tmp_path / "tuned"),
        histories(old) | {"label": np.ones(4, int), "more": np.zeros((4, 2, 2))},
    )
    np.testing.assert_allclose(
        tuned.plan(seen, seed=0).clip(*np.array(source.actions.limits())),
        source.plan(seen, seed=0),
        atol=1e-4,
    )
    (tmp_path / "old").rename(tmp_path / "gone")
    assert "Resuming from step 1" in command("train", "--out", tmp_path / "tuned", "--resume", "--steps=2")
    with pytest.raises(CfgPolicyError, match=r"policy\.width is 32 there, and 64 here"):
        tiny(demos=old, init=tmp_path / "gone", out=tmp_path / "wide", policy={"width": 64})


RANKS = """
import sys, torch
from cfg_policy import PolicyModule
from cfg_policy.cli.main import main

def note(module, *_):
    torch.save((module.state_dict(), module.seen), f"rank{module.global_rank}.pt")

step = PolicyModule.training_step
def training_step(module, batch, number):
    module.seen = batch.actions, batch.seed
    return step(module, batch, number)

PolicyModule.on_train_end, PolicyModule.training_step = note, training_step
main(sys.argv[1:])
"""


def test_two_ranks_train_under_our_flag_then_resume_under_torchrun(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    (tmp_path / "ranks.py").write_text(RANKS)
    flags = [
        "train",
        "--demos",
        write_demos(tmp_path / "set", noisy()),
        "--out=run",
        "--env=toys:Walk",
        *TINY_FLAGS,
    ]
    flags += [
        "--trainer.accelerator=cpu",
        "--trainer.log_every=1",
        "--control.steps=1",
        "--control.guidance=1",
    ]
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=2",
        "--rdzv_backend=c10d",
        "--rdzv_endpoint=127.0.0.1:0",
        "--local_addr=127.0.0.1",
    ]
    for launch in (
        ["ranks.py", *flags, "--trainer.devices=2"],
        [*torchrun, "ranks.py", *flags, "--resume", "--steps=5"],
    ):
        done = subprocess.run(
            [sys.executable, *launch], cwd=tmp_path, capture_output=True, text=True, timeout=200
        )
        assert (
            done.returncode == 0 and done.stdout.count("Unseen seeds") == done.stdout.count("Inputs:") == 1
        ), done.stderr
        (weights, (actions, seed)), (other_weights, (other_actions, other_seed)) = (
            torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1)
        )
        torch.testing.assert_close(weights, other_weights, atol=0, rtol=0)
        assert len(actions) == 8 and seed != other_seed and not torch.equal(actions, other_actions)
    assert "Resuming from step 3" in done.stdout
    rows = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5, 5]
    first, second = (path.name.split("-")[-1] for path in (tmp_path / "run/wandb").glob("offline-run-*"))
    assert first == second


def test_slurm_gives_the_layout(monkeypatch, tmp_path):
    settings = tiny(demos=ramps(), out=tmp_path, trainer={"accelerator": "cpu"}).settings
    for name, value in {"NTASKS": "8", "NNODES": "2", "NTASKS_PER_NODE": "4", "JOB_NAME": "job"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    options = devices.hardware(settings)
    assert (options["devices"], options["num_nodes"], options["plugins"][0].auto_requeue) == (4, 2, False)


def test_resuming_and_overwriting_spare_the_split_the_source_and_the_users_files(tmp_path):
    run = partial(tiny, demos=noisy(), out=tmp_path, evaluation={"episodes": 1, "guidance": []})
    run(env=Walk)
    with (tmp_path / "metrics.jsonl").open("ab") as file:
        file.write(b"\0\0\n")
    assert run(resume=True, steps=4).offline.held_out is False
    with pytest.raises(CfgPolicyError, match="which it starts from"):
        run(init=tmp_path, overwrite=True)
    (tmp_path / "rounds").mkdir()
    run(overwrite=True)
    assert (tmp_path / "rounds").exists()
