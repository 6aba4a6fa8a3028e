"""The CUDA runtime: a whole plan captured once, then replayed with one launch."""

import numpy as np
import torch

from cfg_policy.policy.planner import Planner
from cfg_policy.policy.policy import Policy


class CudaGraph:
    """A graph has fixed shapes, so it always plans for `batch` members; fewer use its first rows."""

    def __init__(self, policy: Policy, planner: Planner, batch: int) -> None:
        self.planner = planner  # the graph reads these weights, so they must stay allocated
        self.arguments = [blank.to(policy.device) for blank in policy.blank_arguments(planner, batch)]
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(policy.device), policy.evaluating():
            # Libraries allocate their workspaces on first use, which must happen before the capture.
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(3):
                    planner(*self.arguments)
                # Other threads, such as another controller's, may go on using the device meanwhile.
                with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                    self.actions = planner(*self.arguments)
            torch.cuda.current_stream().wait_stream(stream)

    def __call__(self, arguments: list[np.ndarray]) -> np.ndarray:
        for fixed, array in zip(self.arguments, arguments, strict=True):
            fixed[: len(array)].copy_(torch.from_numpy(array))
        self.graph.replay()
        return self.actions[: len(arguments[1])].cpu().numpy().copy()
