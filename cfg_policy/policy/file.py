"""The policy file: safetensors weights and scaling, with everything else as JSON in its metadata."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import pydantic
import safetensors
import safetensors.torch
from torch import Tensor

from cfg_policy.errors import CfgPolicyError
from cfg_policy.files import POLICY_FILE, PathLike, atomic
from cfg_policy.networks.pretrained import Blueprint
from cfg_policy.settings import ControlSettings, PolicySettings
from cfg_policy.spec import Spec

FORMAT, VERSION = "cfg-policy", "1"


@dataclass
class Header:
    spec: Spec
    settings: PolicySettings
    control: ControlSettings
    env_map: dict[str, str]
    action_bounds: tuple[list[float], list[float]] | None
    pretrained: dict[str, Blueprint]


def policy_path(path: PathLike) -> Path:
    """A run's folder stands for the policy file in it."""
    path = Path(path).expanduser()
    return path / POLICY_FILE if path.is_dir() else path


def write(path: PathLike, header: Header, tensors: dict[str, Tensor]) -> None:
    metadata = {"format": FORMAT, "version": VERSION, "policy": json.dumps(asdict(header))}
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    with atomic(policy_path(path)) as draft:
        draft.write_bytes(safetensors.torch.save(copies, metadata))


def read(path: Path) -> tuple[Header, dict[str, Tensor]]:
    if not path.is_file():
        raise CfgPolicyError(f"There is no policy file at {path}. Give a run's folder or its {POLICY_FILE}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise CfgPolicyError(f"{path} is truncated, damaged or not a policy file ({error}).") from error
    if metadata.get("format") != FORMAT:
        raise CfgPolicyError(f"{path} is a safetensors file, but not a cfg-policy policy.")
    if metadata.get("version") != VERSION:
        raise CfgPolicyError(
            f"{path} has format version {metadata.get('version')}, and this release reads version {VERSION}. "
            "Upgrade cfg-policy."
        )
    try:
        return pydantic.TypeAdapter(Header).validate_json(metadata.get("policy", "")), tensors
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise CfgPolicyError(f"The description in {path} is damaged: {place}: {first['msg']}.") from error
