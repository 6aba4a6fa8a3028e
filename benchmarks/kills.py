"""Kills one training twenty times, at random moments, and checks that it ends as one that ran through.

python benchmarks/kills.py
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from tqdm import trange

from cfg_policy import Episode, write_demos

with tempfile.TemporaryDirectory() as scratch:
    rng = np.random.default_rng(0)
    demos = write_demos(
        f"{scratch}/set",
        [Episode({"x": rng.normal(size=(50, 4))}, rng.normal(size=(50, 2))) for _ in range(9)],
    )
    train = [
        sys.executable,
        "-m",
        "cfg_policy",
        "train",
        "--demos",
        demos,
        "--resume",
        "--steps=3000",
        "--batch_size=64",
    ]
    # Checkpoints are so frequent that some kills land inside one.
    train += [
        "--policy={width: 64, depth: 2}",
        "--trainer={checkpoint_every: 2, log_every: 5}",
        "--wandb.mode=offline",
    ]
    whole, broken = Path(scratch, "whole"), Path(scratch, "broken")
    subprocess.run([*train, "--out", whole], check=True, capture_output=True)
    resumed_at, drafts = [], 0
    for _ in trange(20, desc="Kills"):
        with subprocess.Popen(
            [*train, "--out", broken], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        ) as process:
            # Nothing is written while Python imports, so the clock starts when the run has its folder.
            began = time.time()
            while not (config := broken / "config.yaml").exists() or config.stat().st_mtime < began:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.01)
            time.sleep(random.uniform(0, 1.5))
            process.kill()
        drafts += any(broken.rglob(".draft-*"))
        checkpoint = broken / "checkpoints/last.ckpt"
        resumed_at.append(torch.load(checkpoint)["global_step"] if checkpoint.exists() else 0)
    subprocess.run([*train, "--out", broken], check=True, capture_output=True)

    weights = (torch.load(run / "checkpoints/last.ckpt")["state_dict"] for run in (whole, broken))
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    metrics = [
        list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines())) for run in (whole, broken)
    ]
    assert metrics[0] == metrics[1] and resumed_at[-1] < 3000
    print(f"Equal weights and metrics. {drafts} kills came during a write. It resumed at steps {resumed_at}.")
