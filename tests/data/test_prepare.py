import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from recorders import lerobot, numbers_in, painted, write_video
from toys import data_for

from cfg_policy import CfgPolicyError, open_demos
from cfg_policy.data.formats.video import VideoFile


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CFG_POLICY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/frames"


@pytest.fixture
def decoded(monkeypatch):
    """Counts the frames that are decoded."""
    counts, frames = [], VideoFile.frames
    monkeypatch.setattr(
        VideoFile, "frames", lambda self, numbers: (counts.append(len(numbers)), frames(self, numbers))[1]
    )
    return lambda: sum(count for count in counts if count > 1)  # single frames only tell the shape


def frames_of(root, **settings):
    return data_for(root, inputs=["observation.top"], **settings).windows.values["observation.top"]


def test_frames_are_decoded_once_until_the_source_or_the_settings_change(tmp_path, cache, decoded):
    root = lerobot(tmp_path / "set")
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(frames_of, [root, root])
    assert (
        numbers_in(first) == numbers_in(second) == numbers_in(frames_of(root, history=3)) == list(range(22))
    )
    assert decoded() == 22 and not first.flags.writeable
    assert numbers_in(frames_of(open_demos(root)[1:])) == list(range(6, 22)) and decoded() == 22
    assert frames_of(root, image_size=40).shape == (22, 16, 40, 3) and decoded() == 44
    write_video(root / "videos/chunk-000/observation.top/episode_000000.mp4", [painted(7)] * 6)
    assert numbers_in(frames_of(root))[:7] == [7] * 6 + [6]


def test_an_interruption_leaves_nothing_that_is_trusted(tmp_path, cache, monkeypatch):
    root = lerobot(tmp_path / "set")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("os.fsync", Mock(side_effect=KeyboardInterrupt))
        frames_of(root)
    assert not [path for path in cache.iterdir() if path.suffix != ".lock"]
    (cache / "killed.draft").write_bytes(b"half")
    frames_of(root)
    (file,) = [path for path in cache.iterdir() if not path.suffix]
    file.write_bytes(b"half")
    assert numbers_in(frames_of(root)) == list(range(22))


def test_a_small_disk_is_refused_with_the_size_needed(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Mock(free=1000))
    with pytest.raises(CfgPolicyError, match=rf"need {22 * 32 * 80 * 3 / 1e9:.3g} GB in .*CFG_POLICY_CACHE"):
        frames_of(lerobot(tmp_path / "set"))
