"""Where files go, and how they are written so that an interruption never leaves half of one."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

PathLike = str | os.PathLike[str]
POLICY_FILE, FRAMES_FILE = "policy.safetensors", "frames.npz"
RUN_FILES = "cfg-policy"  # the folder, among a W&B run's files, that holds a copy of the results
DRAFT = ".draft-"


def cache_folder(name: str) -> Path:
    """A folder for what can be made again, under $CFG_POLICY_CACHE or the user's cache."""
    root = os.environ.get("CFG_POLICY_CACHE") or platformdirs.user_cache_dir("cfg-policy")
    return Path(root).expanduser() / name


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a draft path for a file or folder; it takes the place of `path` once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=DRAFT, dir=path.parent) as scratch:
        draft = Path(scratch, "new" + path.suffix)
        yield draft
        if draft.is_file():  # or a power cut could leave the new name on an empty file
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
        if path.is_dir() and draft.is_dir():  # a rename cannot replace a folder that has files
            path.rename(Path(scratch, "old"))
        draft.replace(path)


def write_json(path: Path, content: object) -> None:
    with atomic(path) as draft:
        draft.write_text(json.dumps(content, indent=1) + "\n")
