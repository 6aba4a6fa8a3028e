"""The CPU runtime: a whole plan as one ONNX Runtime graph, exported from the planner and cached."""

import hashlib
import logging
import warnings
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from cfg_policy.files import atomic, cache_folder
from cfg_policy.log import log
from cfg_policy.networks.parts import has_own_parts
from cfg_policy.policy.planner import Planner
from cfg_policy.policy.policy import Policy

if TYPE_CHECKING:
    import onnx

CACHE_BYTES = 2 * 2**30


class OnnxGraph:
    def __init__(self, policy: Policy, planner: Planner, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")
        graph = cached_graph(policy, planner)
        self.session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self.names = [argument.name for argument in self.session.get_inputs()]

    def __call__(self, arguments: list[np.ndarray]) -> np.ndarray:
        return self.session.run(None, dict(zip(self.names, arguments, strict=True)))[0]


def to_onnx(
    policy: Policy, module: nn.Module, arguments: tuple[Tensor, ...], names: list[str] | None = None
) -> "onnx.ModelProto":
    """A planner as a model that takes any batch size, in all its arguments but the first."""
    log.info("Compiling the plan into one graph.")
    shapes = torch.export.ShapesCollection()
    for argument in arguments[1:]:
        shapes[argument] = {0: torch.export.Dim.DYNAMIC}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with policy.evaluating(), warnings.catch_warnings(action="ignore"):
        # ONNX Runtime optimises a graph as it loads, in a fraction of the exporter's time. But it prints
        # warnings meanwhile, so a graph for others to load, which has names, is optimised here.
        program = torch.onnx.export(
            module,
            arguments,
            dynamic_shapes=shapes.dynamic_shapes(module, arguments),
            input_names=names,
            output_names=["actions"],
            optimize=names is not None,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        part.ClearField("metadata_props")  # stack traces, with the paths of this machine
    for value in (*graph.input[1:], *graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model


def export(policy: Policy, planner: Planner) -> bytes:
    return to_onnx(policy, planner, policy.blank_arguments(planner, batch=3)).SerializeToString()


def cached_graph(policy: Policy, planner: Planner) -> bytes:
    if has_own_parts(policy.settings):  # their code can change without our seeing it
        return export(policy, planner)
    path = cache_folder("graphs") / _fingerprint(policy, planner)
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    graph = export(policy, planner)
    with suppress(OSError):  # a robot's disk may be read-only
        with atomic(path) as draft:
            draft.write_bytes(hashlib.sha256(graph).digest() + graph)
        _prune(path.parent)
    return graph


def _fingerprint(policy: Policy, planner: Planner) -> str:
    """Of all that the graph depends on: settings, weights, our code and the exporter."""
    versions = [torch.__version__, metadata.version("onnxscript")]
    digest = hashlib.sha256(repr((policy.spec, policy.settings, planner.signature, versions)).encode())
    for tensor in planner.state_dict().values():
        digest.update(tensor.contiguous().numpy().data)
    for package in ("method", "networks", "policy", "control"):
        for source in sorted((Path(__file__).parents[1] / package).glob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def _prune(folder: Path) -> None:
    graphs = sorted(folder.glob("[0-9a-f]*"), key=lambda path: path.stat().st_mtime, reverse=True)
    total = 0
    for path in graphs[1:]:
        total += path.stat().st_size
        if total > CACHE_BYTES:
            path.unlink()
