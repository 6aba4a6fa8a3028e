"""Measures plans and training on a CUDA device, and runs the GPU tests.

python benchmarks/gpu.py PUSHT_ZARR [--peer LEROBOT_PYTHON]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import SAME_SIZE, Peer, made_up, mean_time, ms

from cfg_policy import Controller, train
from cfg_policy.control.cuda_graph import CudaGraph
from cfg_policy.evaluation.latency import median_times, planning, typical_observation

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("demos")
parser.add_argument("--peer", help="Without it, the U-Net is set beside the same loop in plain PyTorch.")
parser.add_argument("--device", default="cuda", help="cpu tries this script out.")
parser.add_argument("--settings", type=json.loads, default={}, help="For both trainings, as JSON.")
arguments = parser.parse_args()
device, policy = arguments.device, made_up().policy

graph, eager = (Controller(policy, 2, device=device, runtime=runtime) for runtime in ("auto", "eager"))
for controller in (graph, eager):
    controller.reset(seed=0)
    controller.act(typical_observation(policy))
print(
    f"One CUDA graph: {isinstance(graph.plans.runtime, CudaGraph)}; "
    f"from eager: {np.abs(graph.chunks - eager.chunks).max():.1e}"
)
times = median_times({scale: planning(policy, guidance=scale, device=device) for scale in (1, 2)}, rounds=30)
print(f"Default policy: guided {ms(times[2])}, {times[2] / times[1]:.2f} times unguided")

unet = made_up(**SAME_SIZE).policy
ours = planning(unet, guidance=2, device=device)
if arguments.peer:
    peer = Peer(arguments.peer)
    for compiled in (False, True):
        own, other = peer.race(
            lambda: mean_time(ours, 0.3), "plan", [{"batch": 1, "device": device, "compiled": compiled}]
        )
        print(
            f"U-Net: ours guided {ms(own)}, unguided LeRobot {'compiled' if compiled else 'eager'} "
            f"{ms(other)}, {other / own:.1f}x"
        )
else:
    own, other = median_times(
        {"graph": ours, "eager": planning(unet, guidance=1, device=device, runtime="eager")}
    ).values()
    print(f"U-Net: ours guided {ms(own)}, plain PyTorch unguided {ms(other)}, {other / own:.1f}x")

for recipe in ("pusht-gpu", "pusht-pixels-gpu"):
    with tempfile.TemporaryDirectory() as out:
        settings = {"trainer.accelerator": device, "wandb.mode": "disabled"} | arguments.settings
        run = train(recipe, demos=arguments.demos, out=out, **settings)
        seconds = json.loads(Path(out, "run.json").read_text())["training_seconds"]
    print(f"{recipe}: trained in {seconds:.0f} s; {run.result}")
sys.exit(subprocess.call([sys.executable, "-m", "pytest", "-m", "gpu"], cwd=Path(__file__).parents[1]))
