"""What earlier releases wrote, and what was written against them. Never rewrite the files in `data`."""

import json
import shutil
import sys

import numpy as np
import pytest

import mtsac
from helpers import TESTS
from mtsac.store.checkpoint import read_checkpoint

DATA = TESTS / "data"


def test_a_program_for_the_first_release_still_works(lab):
    program = shutil.copy(DATA / "first_release.py", lab.folder)
    assert "the whole surface works" in lab.start(sys.executable, program).finish(seconds=600).output


@pytest.mark.parametrize(("name", "steps"), [("metaworld", 4000), ("a3c", 320)])
def test_a_format_1_run_repeats_its_score_and_resumes(lab, name, steps):
    shutil.copytree(DATA / f"format-1-{name}", lab.run)
    old = read_checkpoint(lab.best)
    again = lab.call("collectors.evaluate", "--checkpoint", lab.run, "--json").json()
    assert again["digest"] == old.snapshot.digest
    assert again["success"] == old.evaluation.success
    assert again["return"] == pytest.approx(old.evaluation.mean_return, rel=1e-3)  # another CPU rounds differently
    result = mtsac.run(mtsac.load_config(lab.run / "config.yaml"), lab.run)
    assert (result.best, result.official, result.unseen) == tuple(
        map(old.scores.get, ("selected", "official", "unseen"))
    )

    earlier, updates = lab.evaluations(), lab.latest("updates")
    more = {"train.total_steps": steps + 1000, "eval.final_scores": False}
    mtsac.run(mtsac.load_config(lab.run / "config.yaml", more), lab.run, inline=True)
    assert lab.evaluations()[: len(earlier)] == earlier
    assert lab.latest("updates") > updates > 0
    assert read_checkpoint(lab.final).plan == old.plan


@pytest.mark.parametrize("name", ["recipe", "published"])
def test_a_lock_step_run_ends_on_the_tensors_of_the_first_release(tmp_path, name):
    config = mtsac.load_config(json.loads((DATA / "lock-step" / f"{name}.json").read_text()))
    tensors = read_checkpoint(mtsac.run(config, tmp_path, inline=True).final_file).snapshot.tensors
    pinned = read_checkpoint(DATA / "lock-step" / f"{name}.safetensors").snapshot.tensors
    assert tensors.keys() == pinned.keys()
    for key, array in pinned.items():
        np.testing.assert_allclose(tensors[key], array, atol=1e-5, err_msg=key)
