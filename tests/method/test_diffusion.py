import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler

from cfg_policy.method.diffusion import LEVELS, NOISIEST, Diffusion

SCHEDULE = {"num_train_timesteps": LEVELS, "beta_schedule": "squaredcos_cap_v2", "clip_sample_range": 2.0}


def field(x, t):
    return 0.8 * x + 0.3 * torch.sin(x + 3 * t)


@pytest.mark.parametrize("steps", [1, 8, 50])
@pytest.mark.parametrize("stochastic", [False, True])
def test_samplers_match_diffusers(stochastic, steps):
    scheduler = (DDPMScheduler if stochastic else DDIMScheduler)(
        **SCHEDULE, steps_offset=max(0, NOISIEST - LEVELS + LEVELS // steps)
    )
    scheduler.set_timesteps(steps)
    generator = torch.Generator().manual_seed(0)
    noise = torch.stack([torch.randn(64, 4, 2, generator=generator) for _ in range(steps)], dim=1)

    x = torch.randn(64, 4, 2, generator=generator.manual_seed(0))
    options = {"generator": generator} if stochastic else {"use_clipped_model_output": True}
    for level in scheduler.timesteps:
        x = scheduler.step(field(x, 1 - (level.item() + 1) / LEVELS), level, x, **options).prev_sample

    ours = Diffusion(stochastic).sample(field, noise, steps, torch.tensor(-2.0), torch.tensor(2.0))
    torch.testing.assert_close(ours, x, atol=3e-4, rtol=0)


def test_corruption_matches_diffusers():
    data, noise = torch.randn(2, LEVELS, 1, 2, generator=torch.Generator().manual_seed(0))
    levels = torch.arange(LEVELS)
    ours = Diffusion().corrupt(data, noise, 1 - (levels[:, None] + 1) / LEVELS)
    torch.testing.assert_close(
        ours, DDPMScheduler(**SCHEDULE).add_noise(data, noise, levels), atol=1e-4, rtol=0
    )
