import os
from pathlib import Path

import pytest
import torch
from toys import ramps

from cfg_policy import write_demos
from cfg_policy.cli.main import main


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """No test touches the developer's caches or W&B account."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        for name in ("CFG_POLICY_CACHE", "NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(home / name))
        patch.setenv("WANDB_MODE", "disabled")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("OMP_NUM_THREADS", "1")
        torch.set_num_threads(1)  # the tests run in two processes
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def real_data():
    path = Path(__file__).parents[2] / "shared/data"
    if not path.exists():
        pytest.skip("the real demonstrations are not in ../shared/data")
    return path


@pytest.fixture(scope="session")
def pusht_demos(real_data):
    return real_data / "pusht_cchi_v7_replay.zarr"


@pytest.fixture
def store(tmp_path):
    return write_demos(tmp_path / "demos.zarr", ramps())


@pytest.fixture
def command(capsys):
    """Runs the command line, and gives what it printed."""

    def run(*arguments):
        main([str(argument) for argument in arguments])
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(command):
    """Runs a command that must fail, and gives its short message."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            command(*arguments)
        message = stop.value.code
        assert message.startswith("Error: ") and len(message.splitlines()) <= 8
        return message

    return run
