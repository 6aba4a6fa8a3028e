"""The CPU runtime: a whole plan as one ONNX Runtime graph, exported from the planner and cached."""

import hashlib
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from cfg_policy.files import atomic, cache_folder
from cfg_policy.networks.parts import has_own_parts
from cfg_policy.policy.planner import Planner
from cfg_policy.policy.policy import Policy

CACHE_BYTES = 2 * 2**30
PART_BYTES = 32 * 2**20  # of inputs in one run. The activations of a large batch of frames take many GB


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
        weights, *batched = arguments
        rows = max(1, PART_BYTES // sum(array[0].nbytes for array in batched))
        parts = (
            [weights, *(array[first : first + rows] for array in batched)]
            for first in range(0, len(batched[0]), rows)
        )
        return np.concatenate(
            [self.session.run(None, dict(zip(self.names, part, strict=True)))[0] for part in parts]
        )


def export(policy: Policy, planner: Planner) -> bytes:
    from cfg_policy.control.onnx_model import to_onnx  # with a warm cache, onnx is never imported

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
