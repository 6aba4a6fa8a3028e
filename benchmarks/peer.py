"""LeRobot's side of speed.py, which starts this file in LeRobot's own environment.

Each line in is [name, arguments], which makes a task, or a number of seconds to time the present task for.
"""

import json
import sys
import time
from pathlib import Path

import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.policies.diffusion.configuration_diffusion import DiffusionConfig
from lerobot.policies.diffusion.modeling_diffusion import DiffusionPolicy
from torchvision.transforms.v2 import Resize

STATE, BLOCK = "observation.state", "observation.environment_state"


def small_unet(batch, device, compiled):
    config = DiffusionConfig(
        input_features={
            STATE: PolicyFeature(FeatureType.STATE, (2,)),
            BLOCK: PolicyFeature(FeatureType.ENV, (3,)),
        },
        output_features={"action": PolicyFeature(FeatureType.ACTION, (2,))},
        horizon=16,
        n_action_steps=8,
        down_dims=(64, 128, 256),
        noise_scheduler_type="DDIM",
        num_inference_steps=8,
        compile_model=compiled,
        device=device,
    )
    shapes = {STATE: (2, 2), BLOCK: (2, 3), "action": (16, 2)}
    seen = {key: torch.randn(batch, *shape, device=device) for key, shape in shapes.items()}
    return DiffusionPolicy(config).to(device), seen | {
        "action_is_pad": torch.zeros(batch, 16, dtype=bool, device=device)
    }


def plan(batch, device="cpu", compiled=False, bf16=False, threads=None):
    torch.set_num_threads(threads or torch.get_num_threads())
    policy, seen = small_unet(batch, device, compiled)
    policy.eval()
    return torch.autocast(device, torch.bfloat16, bf16)(lambda: policy.predict_action_chunk(seen).cpu())


def train(batch, device="cpu", compiled=False, bf16=False):
    policy, seen = small_unet(batch, device, compiled)
    optimizer = torch.optim.Adam(policy.parameters(), 1e-4, fused=True)

    def step():
        with torch.autocast(device, torch.bfloat16, bf16):
            loss, _ = policy(seen)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def load(root, batch, camera, workers, backend=None):
    rate = json.loads(Path(root, "meta/info.json").read_text())["fps"]
    offsets = {key: [-1 / rate, 0] for key in [STATE, camera] if key} | {
        "action": [t / rate for t in range(16)]
    }
    dataset = LeRobotDataset(
        "local/set",
        root,
        delta_timestamps=offsets,
        tolerance_s=1,  # the recorded times drift
        video_backend=backend,
        return_uint8=True,
        image_transforms=Resize((72, 96)) if camera else None,
    )
    sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**6)
    batches = iter(
        torch.utils.data.DataLoader(
            dataset, batch, sampler=sampler, num_workers=workers, prefetch_factor=1 if workers else None
        )
    )
    # What workers fetched while the other side was timed is not this side's work.
    return (lambda: next(batches)), workers


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    cores = torch.get_num_threads()
    for line in sys.stdin:
        if isinstance(order := json.loads(line), list):
            torch.set_num_threads(cores)
            made = {"plan": plan, "train": train, "load": load}[order[0]](**order[1])
            task, stale = made if isinstance(made, tuple) else (made, 0)
            task()
            milliseconds = None
        else:
            for _ in range(stale):
                task()
            start, calls = time.perf_counter(), 0
            while calls < 2 * stale or time.perf_counter() - start < order:
                task()
                calls += 1
            milliseconds = 1e3 * (time.perf_counter() - start) / calls
        print(json.dumps(milliseconds), file=answers, flush=True)
