import json
import shutil
from unittest.mock import create_autospec

import numpy as np
import pytest
import wandb
import yaml
from toys import untrained
from wandb.apis import public
from wandb.sdk.artifacts.artifact_manifest_entry import ArtifactManifestEntry

from cfg_policy import compare
from cfg_policy.evaluation.results import Result, Rollout, write_results


def result(rate, seed=0, first=0, guidance=1.0):
    wins = np.random.default_rng(seed).random(200) < rate
    return Result(
        guidance, [Rollout(first + i, bool(won), float(won), float(won), 9) for i, won in enumerate(wins)]
    )


def stored(folder, rate, seed, **settings):
    write_results(folder / "results.json", [result(rate, seed)])
    write_results(folder / "sweep.json", [result(rate / scale, seed, guidance=scale) for scale in (1, 2)])
    config = {
        "env": "Toy-v0",
        "seed": seed,
        "policy": {"dropout": 0.1},
        "wandb": {"name": folder.name},
    } | settings
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "metrics.jsonl").write_text('{"step": 1, "train/loss": 2}\n{"step": 2, "train/loss": 1}\n{"ste')
    (folder / "run.json").write_text(json.dumps({"training_seconds": 10 + seed}))
    return folder


def test_seeds_are_grouped_and_a_real_difference_is_found(command, tmp_path):
    runs = [stored(tmp_path / f"a{seed}", 0.5, seed) for seed in range(3)]
    runs += [stored(tmp_path / f"b{seed}", 0.8, seed, policy={"dropout": 0.3}) for seed in range(3, 6)]
    runs += [stored(tmp_path / "c", 0.5, 7, steps=9), stored(tmp_path / "$d^", 0.9, 0, env="Other-v0")]
    printed = command("compare", *runs, "--json", tmp_path / "table.json", "--out", tmp_path / "plot.png")
    rows = json.loads((tmp_path / "table.json").read_text())["groups"]
    assert [(row["seeds"], row.get("success_verdict")) for row in rows] == [
        (3, None),
        (3, "better"),
        (1, "no clear difference"),
        (1, None),
    ]
    assert (rows[1]["policy.dropout"], rows[1]["training_seconds"]) == ("0.3", 14) and "wandb" not in printed
    assert "4 and 1 were not evaluated alike, and are not tested: env differs" in printed
    assert (tmp_path / "plot.png").exists()


def test_files_of_results_and_the_same_run_twice(tmp_path, refusal):
    write_results(tmp_path / "scales.json", [result(0.3, guidance=0), result(0.8, 1)])
    write_results(tmp_path / "later.json", [result(0.3, 2, first=1000, guidance=0)])
    comparison = compare([tmp_path / "scales.json", tmp_path / "later.json"])
    assert [row.get("success_verdict") for row in comparison.rows()] == [
        None,
        "better",
        "no clear difference",
    ]
    assert "their episodes differ. The test is unpaired" in str(comparison)
    assert len(compare([stored(tmp_path / "run", 0.5, 0)] * 2).groups) == 2
    assert "neither a run's folder" in refusal("compare", tmp_path / "typo")
    assert "config.yaml" in refusal("compare", tmp_path)


def test_a_wandb_path_is_read_through_the_clients_own_interface(tmp_path, monkeypatch, refusal):
    """The service is a stand-in whose methods must exist in wandb, with these signatures."""
    assert "wandb login" in refusal("compare", "team/project/abc123")
    folder = stored(tmp_path / "run", 0.5, 0)

    def file(name):
        stand_in = create_autospec(public.File, instance=True)
        stand_in.name = f"cfg-policy/{name}"
        stand_in.download.side_effect = lambda root: shutil.copytree(
            folder, f"{root}/cfg-policy", dirs_exist_ok=True
        )
        return stand_in

    api, run = create_autospec(wandb.Api), create_autospec(public.Run, instance=True)
    artifact, entry = (
        create_autospec(kind, instance=True) for kind in (wandb.Artifact, ArtifactManifestEntry)
    )
    api.return_value.run.return_value, artifact.type, artifact.get_entry.return_value = run, "model", entry
    run.files.return_value, run.logged_artifacts.return_value = (
        [file("config.yaml"), stranger := file("../x.y")],
        [artifact],
    )
    entry.download.side_effect = untrained().save
    monkeypatch.setattr(wandb, "Api", api)
    monkeypatch.setattr(wandb, "login", create_autospec(wandb.login, return_value=True))
    remote, local = compare(["team/project/abc123", folder]).rows()
    assert remote["success"] == pytest.approx(local["success"]) and remote["latency_ms"] > 0
    stranger.download.assert_not_called()
