"""The policy file: safetensors weights and scaling, with everything else as JSON in its metadata."""

import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from cfg_policy.errors import CfgPolicyError
from cfg_policy.files import POLICY_FILE, PathLike, atomic
from cfg_policy.networks.pretrained import Blueprint
from cfg_policy.policy.description import Bounds, Demonstrated
from cfg_policy.settings import VERSION_1_POLICY, ControlSettings, PolicySettings, validated
from cfg_policy.spec import Spec

FORMAT, VERSION = "cfg-policy", "2"


@dataclass
class Header:
    spec: Spec
    settings: PolicySettings
    control: ControlSettings
    env_map: dict[str, str]
    action_bounds: Bounds | None
    pretrained: dict[str, Blueprint]
    demonstrated: Demonstrated


def policy_path(path: PathLike) -> Path:
    """A run's folder stands for the policy file in it."""
    path = Path(path).expanduser()
    return path / POLICY_FILE if path.is_dir() else path


def write(path: PathLike, header: Header, tensors: dict[str, Tensor]) -> None:
    metadata = {"format": FORMAT, "version": VERSION, "policy": json.dumps(asdict(header))}
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    metadata["checksums"] = json.dumps(checksums(metadata["policy"], copies))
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
    if metadata.get("version") not in ("1", VERSION):
        raise CfgPolicyError(
            f"{path} has format version {metadata.get('version')}, and this release reads up to {VERSION}. "
            "Upgrade cfg-policy."
        )
    damaged = f"{path} is damaged"
    try:
        header = json.loads(metadata["policy"])
        if metadata["version"] == "1":
            header = _from_version_1(header, tensors)
        stated = dict(json.loads(metadata["checksums"])) if metadata["version"] != "1" else {}
    except (ValueError, LookupError, TypeError) as error:
        raise CfgPolicyError(f"{damaged}: {type(error).__name__}: {error}.") from error
    found = checksums(metadata["policy"], tensors)
    for name, checksum in stated.items():
        if found.get(name) != checksum:
            raise CfgPolicyError(f"{damaged}: '{name}' {'has changed' if name in found else 'is missing'}.")
    return validated(Header, header, damaged), tensors


def checksums(description: str, tensors: dict[str, Tensor]) -> dict[str, int]:
    """One flipped bit in a weight would still load, and then drive a robot."""
    return {"policy": zlib.crc32(description.encode())} | {
        name: zlib.crc32(
            tensor.reshape(-1).view(torch.uint8).numpy().data, zlib.crc32(str(tensor.dtype).encode())
        )
        for name, tensor in tensors.items()
    }


def _from_version_1(header: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    ranges = {
        item["name"]: [tensors[f"standardisers.{place}.scaler.{end}"].tolist() for end in ("low", "high")]
        for place, item in enumerate(header["spec"]["inputs"])
        if item["kind"] == "vector"
    }
    return header | {"settings": header["settings"] | VERSION_1_POLICY, "demonstrated": {"ranges": ranges}}
