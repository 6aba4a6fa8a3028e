"""Two equally likely Gaussians of deviation 0.5, at (-1, 0) and (1, 0): all is known in closed form."""

import pytest
import torch
from toys import TWO_CLASS_TABLE, moments

from cfg_policy.method.diffusion import Diffusion
from cfg_policy.method.flow import Flow
from cfg_policy.method.guidance import classifier_guided, guided, pass_weights

CENTRES = torch.tensor([[-1.0, 0.0], [1.0, 0.0]])
LABEL = frozenset({"label"})
PROCESSES = {"euler": Flow(), "ddim": Diffusion(), "ddpm": Diffusion(stochastic=True)}


def exact(process, x, t):
    """Each class's ideal prediction (batch, 2, 2) and log p(class | x) (batch, 2), for x (batch, 1, 2)."""
    signal, spread = process.levels(torch.tensor(t))
    variance, offset = 0.25 * signal**2 + spread**2, x - signal * CENTRES
    data, noise = CENTRES + 0.25 * signal * offset / variance, spread * offset / variance
    return process.target(data, noise), (-offset.square().sum(-1) / (2 * variance)).log_softmax(-1)


def predict(process, x, t, told):
    predictions, log_posterior = exact(process, x, t)
    return predictions[:, :1] if told else (log_posterior.exp()[..., None] * predictions).sum(1, keepdim=True)


def free_field(process, scale):
    weights = pass_weights({LABEL: scale})

    def network(x, t):
        parts = zip(weights, x.chunk(len(weights)), strict=True)
        return torch.cat([predict(process, part, t, told=not dropped) for dropped, part in parts])

    return guided(network, torch.tensor(list(weights.values())))


def sample(process, field, steps=100, count=20_000):
    noise = torch.randn(count, process.draws(steps), 1, 2, generator=torch.Generator().manual_seed(0))
    return process.sample(field, noise, steps, torch.tensor(-9.0), torch.tensor(9.0))


@pytest.mark.parametrize("scale", TWO_CLASS_TABLE)
def test_guided_euler_steps_give_the_table(scale):
    assert moments(sample(Flow(), free_field(Flow(), scale))) == pytest.approx(
        TWO_CLASS_TABLE[scale], abs=0.02
    )


@pytest.mark.parametrize("sampler", ["ddim", "ddpm"])
@pytest.mark.parametrize(("scale", "expected"), [(0, (0, 1.25**0.5, 0.5)), (1, (-1, 0.5, 0.5))])
def test_diffusion_gives_the_true_distributions(sampler, scale, expected):
    process = PROCESSES[sampler]
    assert moments(sample(process, free_field(process, scale), steps=250)) == pytest.approx(
        expected, abs=0.02
    )


@pytest.mark.parametrize("sampler", PROCESSES)
@pytest.mark.parametrize("steps", [1, 2, 8])
def test_few_steps_still_find_the_mean(sampler, steps):
    process = PROCESSES[sampler]
    assert moments(sample(process, free_field(process, 1), steps))[0] == pytest.approx(-1, abs=0.05)


@pytest.mark.parametrize("sampler", PROCESSES)
@pytest.mark.parametrize("scale", [1, 3])
def test_the_exact_classifier_agrees_with_classifier_free_guidance(sampler, scale):
    process = PROCESSES[sampler]
    steered = classifier_guided(
        lambda x, t: predict(process, x, t, told=False),
        lambda x, t: exact(process, x, t)[1][:, 0],
        scale,
        process,
    )
    expected = sample(process, free_field(process, scale), count=500)
    torch.testing.assert_close(sample(process, steered, count=500), expected, atol=2e-3, rtol=0)
