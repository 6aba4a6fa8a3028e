"""With real models from the Hugging Face hub, which are downloaded on the first run."""

import socket
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from toys import noisy, step_of, trained, untrained

from cfg_policy import CfgPolicyError, Controller, Episode, Policy
from cfg_policy.networks.pretrained import Pretrained, TextEncoder

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module", autouse=True)
def hub():
    try:
        transformers.AutoConfig.from_pretrained(MINILM)
    except OSError:
        pytest.skip("the Hugging Face hub cannot be reached")


def load_offline(policy, folder, monkeypatch):
    def refuse(*_, **__):
        raise AssertionError("loading a policy must need neither the hub nor its cache")

    policy.save(folder)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    for auto in (transformers.AutoConfig, transformers.AutoModel, transformers.AutoTokenizer):
        monkeypatch.setattr(auto, "from_pretrained", refuse)
    return Policy.load(folder)


@pytest.mark.parametrize(
    ("name", "finetune"), [("microsoft/resnet-50", True), ("facebook/dinov2-small", False)]
)
def test_pretrained_cameras_train_load_offline_and_run_fast(name, finetune, tmp_path, monkeypatch):
    episodes = noisy(camera=(48, 64, 3))
    policy = trained(episodes, steps=2, batch_size=2, history=1, encoders={"camera": name}, finetune=finetune)
    original, trunk = transformers.AutoModel.from_pretrained(name), policy.network.encoders[0].trunk
    assert all(map(torch.equal, original.parameters(), trunk.parameters())) != finetune
    assert all(map(torch.equal, original.buffers(), trunk.buffers()))

    first = step_of(episodes[0])
    controller = Controller(load_offline(policy, tmp_path, monkeypatch), steps=1)
    assert not isinstance(controller.plans.runtime, partial)  # which is the eager one
    controller.reset(seed=0)
    expected = policy.plan({"camera": [[first["camera"]]]}, steps=1, seed=0)
    np.testing.assert_allclose(controller.act(first), expected[0, 0], atol=1e-3)


def test_text_steers_in_new_words_and_each_string_is_encoded_once(tmp_path, monkeypatch):
    episodes = [
        Episode({"task": [wording.format(side)] * 5}, np.full((5, 1), action))
        for wording in ("go {}", "turn to the {}", "{}, please")
        for side, action in [("left", -1.0), ("right", 1.0)]
    ]
    policy = load_offline(trained(episodes, steps=200, batch_size=64, horizon=1), tmp_path, monkeypatch)
    calls = []
    policy.text_encoder.model.register_forward_hook(lambda *_: calls.append(1))
    actions = policy.plan({"task": ["steer left", "steer right"] * 50}, guidance=2, seed=0)[:, 0, 0]
    assert actions[::2].mean() < -0.8 and actions[1::2].mean() > 0.8
    assert Controller(policy, guidance=2, steps=4).act({"task": "steer right"}) > 0
    assert len(calls) == 2
    assert np.isfinite(policy.plan({"task": ["", "far " * 2000, "à gauche"]})).all()
    with pytest.raises(CfgPolicyError, match="'task' must hold strings"):
        policy.plan({"task": [3]})


def test_clip_is_read_through_its_text_tower(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = small | {"eos_token_id": tokenizer.sep_token_id, "bos_token_id": tokenizer.cls_token_id}
    clip = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=small)).eval()
    clip.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    expected = clip.text_model(tokenizer("pick up the cup", return_tensors="pt").input_ids).pooler_output[0]
    ours = TextEncoder(str(tmp_path), Pretrained())("pick up the cup")
    torch.testing.assert_close(ours, expected / expected.square().mean().sqrt())


def test_a_model_that_is_no_camera_encoder_is_refused(tmp_path):
    for name in (MINILM, str(tmp_path)):
        with pytest.raises(CfgPolicyError, match="neither a registered encoder nor"):
            untrained(noisy(camera=(16, 16, 3)), encoders={"camera": name})
