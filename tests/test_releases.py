"""What earlier releases wrote, and what was written against them. Never rewrite the files in `data`."""

import shutil
import sys

import pytest

import mtsac
from helpers import TESTS
from mtsac.store.checkpoint import read_checkpoint

DATA = TESTS / "data"


@pytest.mark.slow
def test_a_program_for_the_latest_release_still_works(lab):
    program = shutil.copy(DATA / "second_release.py", lab.folder)
    assert "the whole surface works" in lab.start(sys.executable, program).finish(seconds=600).output


@pytest.mark.parametrize(
    "name",
    [
        *("1-metaworld", "1-a3c", "2-metaworld", "2-unlike", "2-a3c", "2-care", "2-film", "2-goals"),
        *("3-metaworld", "3-a3c", "3-td3", "3-demonstrations", "3-batch"),
    ],
)
def test_a_run_of_a_release_repeats_its_score_and_resumes(lab, name):
    shutil.copytree(DATA / f"format-{name}", lab.run)
    old = read_checkpoint(lab.best)
    assert old.config.recipe == mtsac.load_config(lab.run / "config.yaml").recipe
    again = lab.call("collectors.evaluate", "--checkpoint", lab.run, "--json", "--trust-imports").json()
    assert again["digest"] == old.snapshot.digest
    assert again["success"] == old.evaluation.success
    assert again["return"] == pytest.approx(old.evaluation.mean_return, rel=1e-3)  # another CPU rounds differently
    result = mtsac.run(mtsac.load_config(lab.run / "config.yaml"), lab.run)
    assert (result.best, result.official, result.unseen) == tuple(
        map(old.scores.get, ("selected", "official", "unseen"))
    )

    earlier, updates = lab.evaluations(), lab.latest("updates")
    more = {"train.total_steps": old.config.train.total_steps + 1000, "eval.final_scores": False}
    mtsac.run(mtsac.load_config(lab.run / "config.yaml", more), lab.run, inline=True)
    assert lab.evaluations()[: len(earlier)] == earlier
    assert lab.latest("updates") > updates > 0
    assert read_checkpoint(lab.final).plan == old.plan
