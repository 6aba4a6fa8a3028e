"""Turns a planner into an ONNX model. Tracing is slow, so our backbones are traced once, not once a step."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import onnx
import onnx.inliner
import torch
from torch import Tensor, nn

from cfg_policy.log import log
from cfg_policy.networks.parts import OUR_BACKBONES
from cfg_policy.policy.planner import Planner
from cfg_policy.policy.policy import Policy

DOMAIN, BACKBONE = "cfg_policy", "Backbone"


def to_onnx(
    policy: Policy, module: nn.Module, arguments: tuple[Tensor, ...], names: list[str] | None = None
) -> onnx.ModelProto:
    """A module that is or holds a planner, for any batch size in all its arguments but the first."""
    log.info("Compiling the plan into one graph.")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    # Only ours are known to take all that they use through their arguments, and to change none of them.
    is_ours = type(policy.network.backbone) in OUR_BACKBONES.values()
    with policy.evaluating(), warnings.catch_warnings(action="ignore"):
        model = (
            _spliced(module, arguments, names)
            if is_ours
            else _traced(module, arguments, arguments[1:], names)
        )
    _forget_origins(model.graph)
    for value in (*model.graph.input[1:], *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model


def _forget_origins(graph: onnx.GraphProto) -> None:
    """The exporter notes stack traces, with the paths of this machine."""
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        part.ClearField("metadata_props")
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            _forget_origins(attribute.g)


def _spliced(module: nn.Module, arguments: tuple[Tensor, ...], names: list[str] | None) -> onnx.ModelProto:
    planner = next(part for part in module.modules() if isinstance(part, Planner))
    example: list[Tensor] = []

    def noted(*given: Tensor) -> Tensor:
        example[:] = (tensor.clone() for tensor in given)
        return given[0]

    def placeholder(x: Tensor, *others: Tensor) -> Tensor:
        return torch.onnx.ops.symbolic(
            f"{DOMAIN}::{BACKBONE}", (x, *others), dtype=x.dtype, shape=x.shape, version=1
        )

    with _calling(planner, noted):
        module(*arguments)
    batched = [tensor for tensor in example if len(tensor) > 1]  # one t may serve all rows
    backbone = _traced(planner.network.backbone, tuple(example), batched, names and ["x", "t", "context"])
    with _calling(planner, placeholder):
        return _with_backbone(_traced(module, arguments, arguments[1:], names), backbone)


@contextmanager
def _calling(planner: Planner, stand_in: Callable[..., Tensor]) -> Iterator[None]:
    backbone, planner.backbone = planner.backbone, stand_in
    try:
        yield
    finally:
        planner.backbone = backbone


def _traced(
    module: nn.Module, arguments: tuple[Tensor, ...], batched: Sequence[Tensor], names: list[str] | None
) -> onnx.ModelProto:
    shapes = torch.export.ShapesCollection()
    for argument in batched:
        shapes[argument] = {0: torch.export.Dim.DYNAMIC}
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
    return program.model_proto


def _with_backbone(model: onnx.ModelProto, backbone: onnx.ModelProto) -> onnx.ModelProto:
    """Each placeholder becomes a copy of the backbone's nodes. All copies share its weights."""
    graph = onnx.compose.add_prefix_graph(backbone.graph, f"{DOMAIN}/")
    inputs, weights, outputs = (
        [v.name for v in part] for part in (graph.input, graph.initializer, graph.output)
    )
    function = onnx.helper.make_function(
        DOMAIN, BACKBONE, inputs + weights, outputs, graph.node, backbone.opset_import
    )
    model.functions.extend([function, *backbone.functions])
    model.graph.initializer.extend(graph.initializer)
    for node in model.graph.node:
        if node.domain == DOMAIN:
            node.input.extend(weights)
    model = onnx.inliner.inline_local_functions(model)
    model.opset_import.remove(next(opset for opset in model.opset_import if opset.domain == DOMAIN))
    return model
