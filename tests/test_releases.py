"""What earlier releases wrote, and what was written against them. Never rewrite the files in `data`."""

import hashlib
import json
import shutil
import sys
from contextlib import closing

import pytest
import safetensors.numpy
from safetensors import safe_open

import mtsac
from helpers import TESTS, contents
from mtsac.extensions import code
from mtsac.reporting.runs import read_runs
from mtsac.service.run import Run, Stage
from mtsac.store.checkpoint import read_checkpoint
from mtsac.store.run_folder import RunFolder

DATA = TESTS / "data"


@pytest.mark.slow
def test_a_program_for_the_latest_release_still_works(lab):
    """The program needs one of the changelog's upgrade steps, because its file has rewards that its task never pays."""
    entry, program = '{"path": "episode.npz", "task": "b"', lab.folder / "program.py"
    program.write_text((DATA / "release_0_3_0.py").read_text().replace(entry, entry + ', "accept": ["rewards"]'))
    assert "the whole surface works" in lab.start(sys.executable, program).finish(seconds=600).output


@pytest.mark.parametrize(
    "name",
    [
        *("1-metaworld", "1-a3c", "2-metaworld", "2-unlike", "2-a3c", "2-care", "2-film", "2-goals"),
        *("3-metaworld", "3-a3c", "3-td3", "3-demonstrations", "3-batch", "3-modules"),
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
    more = {"train.total_steps": old.config.train.total_steps + 300, "eval.final_scores": False}
    if old.config.algorithm != "a3c":
        more["train.compile"] = False
    mtsac.run(mtsac.load_config(lab.run / "config.yaml", more), lab.run, inline=True)
    assert lab.evaluations()[: len(earlier)] == earlier
    assert lab.latest("updates") > updates > 0
    assert read_checkpoint(lab.final).plan == old.plan


def edit_run(folder, change):
    """Apply `change` to the stored contents of run.json, and of both checkpoints."""
    record = json.loads((folder / "run.json").read_text())
    change(record)
    (folder / "run.json").write_text(json.dumps(record))
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            header = json.loads(file.metadata()["mtsac"])
        change(header["checkpoint"])
        header["checksum"] = hashlib.sha256(json.dumps(header["checkpoint"], sort_keys=True).encode()).hexdigest()
        path.write_bytes(
            safetensors.numpy.save(safetensors.numpy.load(path.read_bytes()), {"mtsac": json.dumps(header)})
        )


def stage_of(path, settings=None):
    with closing(RunFolder(path)) as folder:
        return Run(folder, mtsac.load_config(path / "config.yaml", settings or {}), trusted=True).stage


@pytest.mark.parametrize("name", ["1", "1-metaworld", "2-unlike", "3-td3"])
def test_opening_an_earlier_format_writes_nothing(lab, name):
    shutil.copytree(DATA / f"format-{name}", lab.run)
    before = contents(lab.run)
    assert stage_of(lab.run) is Stage.DONE
    assert stage_of(lab.run, {"train.total_steps": 10**6}) is Stage.RESUME
    (run,) = read_runs([lab.run])
    assert run.finished
    assert contents(lab.run) == before


def test_a_report_on_format_1_finds_the_last_versions_official_score_in_the_best_file():
    assert read_checkpoint(DATA / "format-1-metaworld" / "final.safetensors").checks == {}
    (run,) = read_runs([DATA / "format-1-metaworld"])
    assert run.last["official"] == run.best["official"]


@pytest.mark.parametrize(("name", "may_go_on"), [("1", True), ("2-unlike", False)])
def test_only_format_1_could_be_killed_before_its_first_save(lab, name, may_go_on):
    shutil.copytree(DATA / f"format-{name}", lab.run, ignore=shutil.ignore_patterns("state-*", "final.*"))
    edit_run(lab.run, lambda stored: stored.update({key: None for key in ("trained", "finished") if key in stored}))
    if may_go_on:
        assert stage_of(lab.run) is Stage.RESUME
    else:
        with pytest.raises(mtsac.InputError, match="has no saved state"):
            stage_of(lab.run)


def test_format_1s_episodes_at_a_fixed_goal_count_once(lab):
    shutil.copytree(DATA / "format-1-metaworld", lab.run)
    assert read_checkpoint(lab.best).evaluation.independent_episodes == 4
    edit_run(lab.run, lambda stored: stored["config"]["metaworld"].update(goals="fixed"))
    assert {score.independent_episodes for score in RunFolder(lab.run).read_evaluations()} == {2}
    output = lab.call("mtsac.inspect_checkpoint", lab.run).finish().output
    assert "(2 independent episodes" in output
    assert "agrees" in output


@pytest.mark.parametrize(("name", "scored_again"), [("2-unlike", True), ("3-td3", False)])
def test_a_best_score_with_void_episodes_of_format_2_is_taken_again(lab, name, scored_again):
    def make_an_episode_void(stored):
        if "evaluation" in stored:
            next(iter(stored["evaluation"]["tasks"].values())).update(episodes=3, void=1)

    shutil.copytree(DATA / f"format-{name}", lab.run)
    edit_run(lab.run, make_an_episode_void)
    (lab.run / "evaluations.jsonl").unlink()  # its rows are rebuilt from the checkpoints
    more = f"train.total_steps={read_checkpoint(lab.best).config.train.total_steps + 10}"
    output = lab.call("mtsac.train", "--inline", "--run-dir", lab.run, "--set", more).finish().output
    assert ("its best version is scored again" in output) == scored_again
    assert not RunFolder(lab.run).record().stale_scores


def test_a_code_hash_of_format_2_still_tells_whether_the_module_has_changed(lab, monkeypatch):
    def changes():
        return RunFolder(lab.run).record().origin.changes() + read_checkpoint(lab.best).origin.changes()

    source = "GAIN = 1  # a comment\n"
    (module := lab.folder / "old_method.py").write_text(source)
    monkeypatch.syspath_prepend(lab.folder)
    shutil.copytree(DATA / "format-2-unlike", lab.run)
    edit_run(lab.run, lambda stored: stored.update(origin={"code": {"old_method": "0276cf3151f1b173"}}))
    assert changes() == []

    module.write_text("GAIN = 2")
    assert ["the code of 'old_method' differs" in change for change in changes()] == [True, True]

    RunFolder(lab.run).write_code({"old_method.py": source.encode()})
    origin = read_checkpoint(lab.best).origin
    with code.pinned(code.read_copy(lab.run / "code")):  # as --run-code does, after it has read the file
        assert origin.changes() == []
