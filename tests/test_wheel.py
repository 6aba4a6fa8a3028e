import subprocess
import sys
import zipfile
from pathlib import Path


def test_the_wheel_holds_recipes_environments_and_cards_inside_the_package(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=Path(__file__).parents[1], check=True)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    inside = {"configs/quickstart.yaml", "envs/rover.py", "datasets/pusht.md", "py.typed"}
    assert {f"cfg_policy/{name}" for name in inside} <= set(names)
    assert all(name.startswith("cfg_policy") for name in names)
