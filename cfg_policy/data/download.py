"""Fetches a zip of demonstrations, once."""

import hashlib
import http.client
import shutil
import urllib.request
import zipfile
from pathlib import Path

from tqdm import tqdm

from cfg_policy.data.opening import format_of
from cfg_policy.errors import CfgPolicyError
from cfg_policy.files import atomic, cache_folder


def download_demos(url: str) -> Path:
    """The zarr store in the archive at `url`, unpacked into the cache."""
    folder = cache_folder("downloads") / hashlib.sha256(url.encode()).hexdigest()[:16]
    if folder.exists():
        return folder / _store_in(folder, url)
    with atomic(folder) as draft:
        archive = draft.with_name("archive.zip")
        try:
            with urllib.request.urlopen(url, timeout=30) as reply, archive.open("wb") as file:
                size = int(reply.headers.get("Content-Length", 0)) or None
                with tqdm.wrapattr(reply, "read", total=size, desc="Downloading") as counted:
                    shutil.copyfileobj(counted, file)
            with zipfile.ZipFile(archive) as opened:
                opened.extractall(draft)
        except (OSError, ValueError, http.client.HTTPException, zipfile.BadZipFile) as error:
            raise CfgPolicyError(
                f"Cannot download {url}: {error}. Try again, or unpack it yourself and pass --demos PATH."
            ) from error
        store = _store_in(draft, url)
    return folder / store


def _store_in(folder: Path, url: str) -> Path:
    stores = [ends.parents[1] for ends in folder.glob("**/meta/episode_ends") if format_of(ends.parents[1])]
    if len(stores) != 1:
        raise CfgPolicyError(f"{url} must hold one zarr store of demonstrations, but holds {len(stores)}.")
    return stores[0].relative_to(folder)
