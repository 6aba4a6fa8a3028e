from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from toys import noisy, untrained

from cfg_policy import Controller, train
from cfg_policy.control import onnx_graph
from cfg_policy.control.cuda_graph import CudaGraph
from cfg_policy.networks.parts import OUR_BACKBONES
from cfg_policy.policy.planner import Planner

EPISODES = noisy(state=(3,), label=(), camera=(16, 16, 3))
RUNTIMES = [("cpu", onnx_graph.OnnxGraph), pytest.param("cuda", CudaGraph, marks=pytest.mark.gpu)]


def drive(controller):
    """Three members that soon plan at different ticks."""
    controller.reset(seed=0)
    actions = []
    for t in range(6):
        controller.reset(mask=[t == 1, False, False])
        actions.append(
            controller.act({key: values[t : t + 3] for key, values in EPISODES[0].observations.items()})
        )
    return actions


@pytest.mark.parametrize(("device", "runtime"), RUNTIMES)
@pytest.mark.parametrize(
    "control",
    [
        {"guidance": 0},
        {"guidance": 1},
        {"guidance": {"label": 3, "state": 0.5}, "guidance_interval": (0.4, 1), "absent": ["camera"]},
    ],
)
def test_the_fast_runtime_matches_eager(device, runtime, control):
    policy = untrained(EPISODES)
    fast = Controller(policy, num_envs=3, steps=2, device=device, **control)
    eager = Controller(policy, num_envs=3, steps=2, device="cpu", runtime="eager", **control)
    assert isinstance(fast.plans.runtime, runtime) and policy.device.type == "cpu"
    np.testing.assert_allclose(drive(fast), drive(eager), atol=1e-4 if device == "cpu" else 1e-2)


def test_graphs_are_cached_across_scales_but_never_stale_or_damaged(monkeypatch, tmp_path):
    monkeypatch.setenv("CFG_POLICY_CACHE", str(tmp_path))
    monkeypatch.setattr(onnx_graph, "export", export := Mock(wraps=onnx_graph.export))
    policy = untrained(EPISODES, inputs=["state"])

    def exports_after(guidance):
        fast, eager = (
            Controller(policy, guidance, num_envs=3, steps=1, device="cpu", runtime=r)
            for r in ("auto", "eager")
        )
        np.testing.assert_allclose(drive(fast), drive(eager), atol=1e-4)
        return export.call_count

    assert (exports_after(2), exports_after(3)) == (1, 1)
    (graph,) = (tmp_path / "graphs").iterdir()
    graph.write_bytes(graph.read_bytes()[:-10])
    assert exports_after(2) == 2
    policy.actions.mean += 1
    assert exports_after(2) == 3
    monkeypatch.setenv("CFG_POLICY_CACHE", str(graph))  # a file, so that nothing can be written under it
    assert exports_after(2) == 4


class NoHostData(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        assert all(value.is_meta for value in arguments if isinstance(value, torch.Tensor) and value.ndim), (
            function
        )
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize("backbone", OUR_BACKBONES)
@pytest.mark.parametrize("sampler", ["euler", "ddpm"])
def test_a_plan_neither_reads_from_nor_copies_to_its_device(backbone, sampler, monkeypatch):
    """CUDA graph capture forbids both. Meta tensors have no values, so reading one raises."""
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)  # which knows no meta device
    policy = untrained(EPISODES, backbone=backbone, objective="flow" if sampler == "euler" else "diffusion")
    planner = Planner(policy.to("meta"), policy.control_with(guidance=2, steps=2, sampler=sampler))
    arguments = [argument.to("meta") for argument in policy.blank_arguments(planner, 3)]
    with torch.no_grad(), NoHostData():
        assert planner(*arguments).shape == (3, 4, 2)


class Recording(TorchDispatchMode):
    """Stands in for a CUDA graph: it replays the recorded operations on the very same tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.calls.append((function, arguments, keywords or {}, function(*arguments, **keywords or {})))
        return self.calls[-1][-1]

    @torch.no_grad()
    def replay(self):
        for function, arguments, keywords, outputs in self.calls:
            new = function(*arguments, **keywords)
            if not function.is_view:
                for old, value in zip(
                    *(v if isinstance(v, tuple) else [v] for v in (outputs, new)), strict=True
                ):
                    old.copy_(value)


def test_the_cuda_runtime_feeds_and_reads_its_fixed_buffers(monkeypatch):
    @contextmanager
    def capture(graph, **_):
        with graph:
            yield

    stand_ins = {"CUDAGraph": Recording, "graph": capture, "device": nullcontext, "stream": nullcontext}
    policy = untrained(EPISODES)
    replayed, eager = (
        Controller(policy, 2, num_envs=3, steps=2, device="cpu", runtime="eager") for _ in range(2)
    )
    for name, stand_in in (stand_ins | {"Stream": Mock(), "current_stream": Mock()}).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    replayed.plans.runtime = CudaGraph(policy, Planner(policy, replayed.control), batch=3)
    np.testing.assert_allclose(drive(replayed), drive(eager), atol=1e-4)


def test_a_large_batch_is_planned_in_parts_that_change_nothing(monkeypatch):
    controller = Controller(untrained(EPISODES), 2, num_envs=3, steps=2, device="cpu")
    whole, runtime = drive(controller), controller.plans.runtime
    monkeypatch.setattr(onnx_graph, "PART_BYTES", 4000)  # two members' inputs
    monkeypatch.setattr(runtime, "session", Mock(wraps=runtime.session))
    np.testing.assert_allclose(drive(controller), whole, atol=1e-6)
    assert {len(call.args[1][runtime.names[1]]) for call in runtime.session.run.call_args_list} == {1, 2}


def test_the_backbone_is_traced_once_however_many_steps_there_are():
    policy, calls = untrained(EPISODES, inputs=["state"]), []
    policy.network.backbone.register_forward_hook(lambda *_: calls.append(1))
    assert isinstance(Controller(policy, 2, steps=5, device="cpu").plans.runtime, onnx_graph.OnnxGraph)
    assert len(calls) <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("backbone", OUR_BACKBONES)
def test_each_backbone_trains_on_a_gpu_and_then_replays_as_one_graph(backbone, tmp_path):
    policy = {"backbone": backbone, "width": 64, "depth": 1, "inputs": ["state", "label", "camera"]}
    run = train(demos=EPISODES, out=tmp_path, steps=5, policy=policy, trainer={"accelerator": "cuda"})
    fast = Controller(run.policy, 2, num_envs=3, device="cuda")
    assert isinstance(fast.plans.runtime, CudaGraph)
    eager = Controller(run.policy, 2, num_envs=3, device="cpu", runtime="eager")
    np.testing.assert_allclose(drive(fast), drive(eager), atol=3e-2)
