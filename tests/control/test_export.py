import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from toys import histories, noisy, trained, untrained

import cfg_policy
from cfg_policy import CfgPolicyError, Episode, export
from cfg_policy.control import export as exporting
from cfg_policy.networks.parts import OUR_BACKBONES
from cfg_policy.spec import Selector


def plan_with(path, seen, guidance, noise, prefix):
    padded = np.zeros((len(noise), 4, 2), np.float32)
    padded[:, : prefix.shape[1]] = prefix
    fed = {
        "guidance": np.float32(guidance),
        "noise": noise,
        "prefix": padded,
        "committed": np.full(len(noise), prefix.shape[1]),
    }
    seen = {
        key: values.astype(np.float32) if values.dtype == float else values for key, values in seen.items()
    }
    return onnxruntime.InferenceSession(path).run(None, fed | seen)[0]


@pytest.mark.parametrize("backbone", OUR_BACKBONES)
@pytest.mark.parametrize("camera", [{}, {"camera": (45, 60, 3)}], ids=["state", "camera"])
def test_exported_plans_are_the_eager_ones(backbone, camera, command, tmp_path):
    episodes, path = noisy(state=(3,), **camera), tmp_path / "policy.onnx"
    policy = trained(episodes, backbone=backbone, image_size=20)
    policy.save(tmp_path)
    assert "match PyTorch's" in command("export", tmp_path, "--out", path, "--control.steps=2")
    rng, span = np.random.default_rng(1), (policy.actions.high - policy.actions.low).numpy()
    for batch, scale in [(1, 0), (1, 1), (3, 2.5)]:
        seen, noise, prefix = (
            histories(episodes[:batch]),
            rng.standard_normal((batch, 4, 2), np.float32),
            np.ones((batch, batch // 2, 2)),
        )
        expected = policy.plan(seen, scale, 2, noise=noise, prefix=prefix)
        assert (np.abs(plan_with(path, seen, [scale], noise, prefix) - expected) / span).max() < 1e-4
    assert str(Path(cfg_policy.__file__).parent).encode() not in path.read_bytes()


def test_groups_labels_depth_and_the_metadata(tmp_path):
    episodes = [
        Episode(e.observations | {"label": 5 * e.observations["label"] - 1}, e.actions)
        for e in noisy(label=(), depth=(30, 40))
    ]
    episodes[0].observations["depth"][:, :9] = np.nan
    policy, path = untrained(episodes, image_size=16, objective="diffusion"), tmp_path / "policy.onnx"
    export(policy, path, guidance={"label": 3, "depth": 1}, steps=2, sampler="ddpm")
    described = json.loads(
        onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map["cfg_policy"]
    )
    assert described["guidance"] == {"label": 3, "depth": 1} and described["spec"]["inputs"][0][
        "classes"
    ] == [-1, 4, 9]
    seen, noise = histories(episodes), np.random.default_rng(0).standard_normal((4, 2, 4, 2), np.float32)
    seen = {"label": seen["label"][:, 1:], "depth": seen["depth"][..., None]}
    expected = policy.plan(seen, {"label": 2, "depth": 0.5}, 2, noise=noise, sampler="ddpm")
    np.testing.assert_allclose(
        plan_with(path, seen, [2, 0.5], noise, np.zeros((4, 0, 2))), expected, atol=1e-3
    )
    with pytest.raises(Exception, match="out of data bounds"):
        plan_with(path, seen | {"label": 0 * seen["label"]}, [1, 1], noise, np.zeros((4, 0, 2)))


@pytest.mark.parametrize("shape", [(480, 640, 3), (97, 101, 3)])
def test_the_graph_resizes_as_the_reader_does(shape):
    (episode,) = noisy(steps=2, camera=shape)[:1]
    policy, frames = untrained([episode]), episode.observations["camera"]
    resized = exporting.RawInput(policy.spec.inputs[0])(torch.from_numpy(frames)[None])[0].numpy()
    assert (resized != policy.readers["camera"](frames, Selector("camera"))).mean() < 1e-3


def test_a_graph_that_disagrees_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(exporting.RawInput, "forward", lambda _, values: -values)
    with pytest.raises(CfgPolicyError, match="differ from PyTorch's"):
        export(untrained(dropout=0), tmp_path / "policy.onnx", steps=1)
    with pytest.raises(CfgPolicyError, match=r"ends in \.onnx"):
        export(untrained(), tmp_path / "policy.safetensors")
    assert not list(tmp_path.iterdir())
