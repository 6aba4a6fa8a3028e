from functools import partial

import numpy as np
import pytest
import torch
from toys import data_for, histories, noisy, step_of, trained, untrained

from cfg_policy import CfgPolicyError, Controller, Episode, PolicyModule, PolicySettings
from cfg_policy.networks.cameras import Patches, crop
from cfg_policy.policy.scaling import Standardiser


def test_random_crops_differ_by_example_and_not_by_frame():
    torch.manual_seed(0)
    numbered = torch.arange(100).view(1, 1, 10, 10, 1).expand(200, 2, 10, 10, 3)
    cropped = crop(numbered, 0.8, at_random=True)
    assert torch.equal(cropped - cropped[:, :1, :1, :1], numbered[:, :, :8, :8])
    assert set(cropped[:, 0, 0, 0, 0].tolist()) == {0, 1, 2, 10, 11, 12, 20, 21, 22}
    assert torch.equal(crop(numbered, 0.8, at_random=False), numbered[:, :, 1:9, 1:9])


@pytest.mark.parametrize(("rows", "columns"), [(480, 640), (720, 1280)])
def test_most_of_a_large_view_reaches_the_encoder(rows, columns):
    y, x = np.mgrid[:rows, :columns]
    frame = np.stack([y * 255 / rows, x * 255 / columns, 0 * x], -1).astype(np.uint8)
    policy = untrained([Episode({"camera": [frame, frame]}, np.eye(2))])
    seen = []
    policy.network.encoders[0].register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    policy.plan({"camera": [[frame, frame]]})
    pixels = (seen[0] + 1).flatten(0, 3)
    assert max(seen[0].shape) <= 96
    assert ((pixels.amax(0) - pixels.amin(0))[:2] / 2).prod() > 0.75


def test_the_same_frame_in_any_usual_form_gives_the_same_action():
    episodes = noisy(camera=(24, 32, 3))
    policy, frames = untrained(episodes, image_size=16), histories(episodes)["camera"]
    expected = policy.plan({"camera": frames}, seed=0)
    assert not np.allclose(policy.plan({"camera": frames[::-1]}, seed=0), expected, atol=1e-7, rtol=0)
    planes = np.moveaxis(frames, -1, 2)
    for form in (planes, planes / 255, frames.astype(np.float32), torch.tensor(planes).float() / 255):
        before = np.array(form.tolist())
        np.testing.assert_array_equal(policy.plan({"camera": form}, seed=0), expected)
        np.testing.assert_array_equal(form, before)
    with pytest.raises(CfgPolicyError, match="Give them raw"):
        policy.plan({"camera": frames / 127.5 - 1})
    with pytest.raises(CfgPolicyError, match=r"shape \(32, 24, 3\).*expects \(24, 32, 3\)"):
        policy.plan({"camera": frames.swapaxes(2, 3)})


def test_frames_stay_bytes_and_several_draws_share_one_encoding():
    data = data_for(noisy(camera=(16, 16, 3)))
    batch, network, sizes = data.batch(0), data.policy.network, []
    for part in (network.encoders[0], network.backbone):
        part.register_forward_pre_hook(lambda _, arguments: sizes.append(len(arguments[0])))
    PolicyModule(data.policy).losses(batch)
    assert batch.observations[0].dtype == torch.uint8
    assert sizes == [16, 64]


def test_mixed_cameras_and_depth_run_on_the_fast_runtime():
    episodes = noisy(front=(48, 64, 3), wrist=(20, 20, 3), metres=(16, 24), state=(2,))
    for episode in episodes:
        episode.observations["millimetres"] = (1000 * np.abs(episode.observations["metres"])).astype(
            np.uint16
        )
        episode.observations["metres"][:, 0, :2] = np.nan, np.inf  # pixels with no return
    policy = trained(episodes, image_size=32)
    assert [(item.kind, item.shape) for item in policy.spec.inputs] == [
        ("image", (24, 32, 3)),
        ("image", (20, 20, 3)),
        ("depth", (16, 24, 1)),
        ("vector", (2,)),
        ("depth", (16, 24, 1)),
    ]
    control, first = {"guidance": {"front+wrist": 2.0}, "steps": 2}, step_of(episodes[0])
    controller = Controller(policy, **control)
    assert not isinstance(controller.plans.runtime, partial)  # which is the eager one
    controller.reset(seed=0)
    expected = policy.plan({key: [[value] * 2] for key, value in first.items()}, seed=0, **control)
    np.testing.assert_allclose(controller.act(first), expected[0, 0], atol=1e-3)
    with pytest.raises(CfgPolicyError, match="another unit"):
        controller.act(first | {"millimetres": first["millimetres"] / 1000})
    with pytest.raises(CfgPolicyError, match="'metres' holds a NaN"):
        controller.act(first | {"metres": first["metres"] * np.nan})


@pytest.mark.parametrize(("channels", "frames"), [(3, 2), (1, 1)])
def test_the_first_convolution_is_the_usual_one_over_all_frames_channels(channels, frames):
    layer, pictures = Patches(channels, frames, 5), torch.randn(2, frames, 15, 18, channels)
    stacked = torch.cat(pictures.unbind(1), dim=-1).permute(0, 3, 1, 2)
    torch.testing.assert_close(layer(pictures), torch.nn.Conv2d.forward(layer, stacked))


def test_under_autocast_only_the_default_encoders_pixels_are_rounded_and_only_once():
    item = untrained(noisy(camera=(16, 16, 3))).spec.inputs[0]
    ours, theirs = (Standardiser(item, PolicySettings(crop=1, encoders=e)) for e in ({}, {"camera": "own"}))
    pixels = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16, 1)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(ours(pixels), (pixels / 127.5 - 1).bfloat16())
        torch.testing.assert_close(theirs(pixels), pixels / 127.5 - 1)
