"""Plans in this process, on the fastest runtime that the device has."""

import copy
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from cfg_policy.control.cuda_graph import CudaGraph
from cfg_policy.control.onnx_graph import OnnxGraph
from cfg_policy.errors import CfgPolicyError
from cfg_policy.log import log
from cfg_policy.policy.planner import Planner
from cfg_policy.policy.policy import Policy, Request
from cfg_policy.settings import ControlSettings, Runtime

Device = str | torch.device | None


class LocalPlanner:
    """Request -> chunks (batch, horizon, action). `threads` limits the CPU's."""

    def __init__(
        self,
        policy: Policy,
        control: ControlSettings,
        batch: int,
        device: Device,
        runtime: Runtime,
        threads: int | None = None,
    ) -> None:
        if runtime not in ("auto", "eager"):
            raise CfgPolicyError(f"runtime must be 'auto' or 'eager', not {runtime!r}.")
        self.policy = _on_device(policy, device)
        self.planner = Planner(self.policy, control)
        self.noise_shape = self.planner.noise_shape
        self.runtime: Callable[[list[np.ndarray]], np.ndarray] = partial(self.policy.run, self.planner)
        # Classifier guidance needs autograd, which neither graph has.
        if runtime == "auto" and not self.planner.steering:
            self._compile(batch, threads)

    def __call__(self, request: Request) -> np.ndarray:
        chunks = self.runtime(self.policy.arguments(self.planner, request))
        if not np.isfinite(chunks).all():
            raise CfgPolicyError("The plan is not finite, so no command is given. Is the policy damaged?")
        return chunks

    def close(self) -> None:
        """There is no connection to end."""

    def _compile(self, batch: int, threads: int | None) -> None:
        # A small plan gains little from more threads, and would stall whenever the robot has their cores.
        is_small = batch < 8 and not self.policy.spec.has_camera
        try:
            if self.policy.device.type == "cuda":
                self.runtime = CudaGraph(self.policy, self.planner, batch)
            elif self.policy.device.type == "cpu":
                self.runtime = OnnxGraph(
                    self.policy, self.planner, 1 if is_small else threads or torch.get_num_threads()
                )
        except Exception as error:  # the exporter, ONNX Runtime and CUDA each have exceptions of their own
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            log.warning(
                f"This network does not compile to one graph, so it runs eagerly, and slower: {cause}"
            )


def _on_device(policy: Policy, device: Device) -> Policy:
    """The policy itself, or a copy of it: the caller's stays where it is."""
    if device is None:
        device = "cuda" if policy.device.type == "cpu" and torch.cuda.is_available() else policy.device
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise CfgPolicyError(f"'{device}' is not a device. Give one like 'cpu' or 'cuda:0'.") from error
    if device.type == "cuda" and not torch.cuda.is_available():
        raise CfgPolicyError("The device is cuda, but PyTorch finds none here. Leave it out, or give 'cpu'.")
    return policy if device == policy.device else copy.deepcopy(policy).to(device)
