import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from toys import TINY_FLAGS, noisy

from cfg_policy import CfgPolicyError, Policy, write_demos
from cfg_policy.data.download import download_demos


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The address of a local server of an archive laid out like the public one."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write_demos(tmp_path / "pusht/replay.zarr", noisy(state=(5,)))
    shutil.make_archive(tmp_path / "pusht", "zip", tmp_path, "pusht")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_recipe_downloads_its_demonstrations(site, command, tmp_path):
    flags = [*TINY_FLAGS, "--policy.horizon=16", "--env=null", "--out", tmp_path / "run"]
    command("train", "pusht", "--download", f"{site}/pusht.zip", *flags)
    assert Policy.load(tmp_path / "run").spec.names == ["state[:2]", "state[2:]"]


def test_a_failed_download_leaves_nothing_and_a_good_one_is_kept(site, tmp_path, capsys):
    url, archive = f"{site}/later.zip", tmp_path / "later.zip"
    with pytest.raises(CfgPolicyError, match=r"404.*--demos PATH"):
        download_demos(url)
    archive.write_bytes((tmp_path / "pusht.zip").read_bytes()[:-100])
    with pytest.raises(CfgPolicyError, match="not a zip file"):
        download_demos(url)
    shutil.copy(tmp_path / "pusht.zip", archive)
    store = download_demos(url)
    assert store.name == "replay.zarr" and "Downloading: 100%" in capsys.readouterr().err
    archive.unlink()
    assert download_demos(url) == store
