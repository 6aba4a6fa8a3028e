"""Conditional robot policies with classifier-free guidance.

Names load on first use, so that a robot's process never imports the training libraries.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cfg_policy.control.controller import Controller as Controller
    from cfg_policy.control.export import export as export
    from cfg_policy.control.realtime import RealTimeController as RealTimeController
    from cfg_policy.data.episodes import Episode as Episode
    from cfg_policy.data.opening import open_demos as open_demos
    from cfg_policy.data.zarr_writer import write_demos as write_demos
    from cfg_policy.errors import CfgPolicyError as CfgPolicyError
    from cfg_policy.evaluation.offline import evaluate_offline as evaluate_offline
    from cfg_policy.evaluation.rollouts import evaluate as evaluate
    from cfg_policy.networks.parts import register_backbone as register_backbone
    from cfg_policy.networks.parts import register_encoder as register_encoder
    from cfg_policy.policy.policy import Policy as Policy
    from cfg_policy.settings import OptimizerSettings as OptimizerSettings
    from cfg_policy.settings import PolicySettings as PolicySettings
    from cfg_policy.tracking.compare import compare as compare
    from cfg_policy.tracking.dry_run import dry_run as dry_run
    from cfg_policy.training.datamodule import DemoDataModule as DemoDataModule
    from cfg_policy.training.improve import improve as improve
    from cfg_policy.training.module import PolicyModule as PolicyModule
    from cfg_policy.training.train import train as train

_HOMES = {
    "CfgPolicyError": "errors",
    "Controller": "control.controller",
    "DemoDataModule": "training.datamodule",
    "Episode": "data.episodes",
    "OptimizerSettings": "settings",
    "Policy": "policy.policy",
    "PolicyModule": "training.module",
    "PolicySettings": "settings",
    "RealTimeController": "control.realtime",
    "compare": "tracking.compare",
    "dry_run": "tracking.dry_run",
    "evaluate": "evaluation.rollouts",
    "evaluate_offline": "evaluation.offline",
    "export": "control.export",
    "improve": "training.improve",
    "open_demos": "data.opening",
    "register_backbone": "networks.parts",
    "register_encoder": "networks.parts",
    "train": "training.train",
    "write_demos": "data.zarr_writer",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
