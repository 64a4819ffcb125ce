"""The commands that inspect, score, export and reuse a checkpoint."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mtsac
from helpers import assert_earns_its_score, toy, toy_config, write_toy_checkpoint
from mtsac.records.origin import Origin
from mtsac.store.checkpoint import read_checkpoint, write_checkpoint

FORMAT_1 = Path(__file__).parent / "data" / "format-1"
SHARED_KEYS = ("version", "digest", "env_steps", "seconds", "success", "return", "tasks")


@pytest.fixture
def old_run(lab):
    return shutil.copytree(FORMAT_1, lab.run)


@pytest.mark.libraries
def test_a_format_1_run_folder_opens_whole_and_resumes(lab, old_run):
    """Never regenerate that folder. It stands for the old runs that users still have."""
    facts = lab.call("mtsac.inspect_checkpoint", old_run, "--json").json()
    assert {key: facts[key] for key in SHARED_KEYS} in lab.evaluations()
    assert facts["log"].startswith("agrees")
    again = lab.call("collectors.evaluate", "--checkpoint", lab.best, "--json").json()
    assert (again["digest"], again["return"]) == (facts["digest"], pytest.approx(facts["return"], rel=1e-3))
    lab.call("mtsac.report", old_run).finish()

    earlier, more = lab.evaluations(), ["--set", "train.total_steps=1200", "--set", "log.tensorboard=true"]
    trainer = lab.call(
        "mtsac.train", "--config", old_run / "config.yaml", "--run-dir", old_run, "--inline", *more
    ).finish()
    assert "resuming from 800 steps and 12 updates" in trainer.output
    assert lab.evaluations()[: len(earlier)] == earlier
    assert (lab.latest("env_steps"), lab.latest("replay")) == (1200, 400)

    events = EventAccumulator(str(old_run / "tensorboard")).Reload()
    new = [(row["env_steps"], pytest.approx(row["return"])) for row in lab.evaluations()[len(earlier) :]]
    assert [(event.step, event.value) for event in events.Scalars("eval/return")] == new
    assert events.Scalars("train/updates")[-1].value == lab.latest("updates")


def test_inspecting_shows_the_evidence_and_imports_neither_torch_nor_the_files_modules(lab):
    write_toy_checkpoint(lab.folder / "file")
    output = lab.python("mtsac.inspect_checkpoint", "file", PYTHONPROFILEIMPORTTIME="1").finish().output
    imported = {line.split("|")[-1].strip() for line in output.splitlines() if line.startswith("import time")}
    assert "safetensors" in imported
    assert not imported & {"torch", "toys", "gymnasium", "metaworld"}
    for words in ("version  7", "recomputed, matches", "right", "2 episodes a task", "[16, 2]", "sac.tau=", "packages"):
        assert words in output


def test_inspecting_fails_on_other_weights_and_on_a_log_that_disagrees(lab, old_run):
    log, content = old_run / "evaluations.jsonl", bytearray(lab.best.read_bytes())
    content[-1] ^= 1
    (lab.folder / "flipped").write_bytes(content)
    assert "digest mismatch" in lab.call("mtsac.inspect_checkpoint", "flipped").finish(2).output

    rows = log.read_text()
    log.write_text(
        rows + rows.splitlines()[0].replace('"version": ', '"version": 9').replace('"return": -', '"return": ') + "\n"
    )
    assert "higher" in lab.call("mtsac.inspect_checkpoint", old_run).finish(1).output
    log.write_text("")
    assert "disagree" in lab.call("mtsac.inspect_checkpoint", old_run).finish(1).output


def test_two_checkpoints_are_compared(lab):
    write_toy_checkpoint(lab.folder / "a")
    write_toy_checkpoint(lab.folder / "b", toy_config({"tasks": [toy("left"), toy("up")], "sac.tau": 0.5}), 8, 4.0)
    lines = [line.split() for line in lab.call("mtsac.inspect_checkpoint", "a", "b").finish().output.splitlines()]
    assert ["left", "1.50", "4.00", "+2.50"] in lines
    assert ["up", "-", "4.00"] in lines
    assert ["sac.tau:", "0.02", "->", "0.5"] in lines


def test_a_module_that_a_file_names_is_imported_only_with_trust(lab, monkeypatch):
    monkeypatch.syspath_prepend(lab.folder)
    (lab.folder / "marking.py").write_text("open('imported', 'w').close()\nfrom toys import *")
    path = write_toy_checkpoint(lab.folder / "file")
    checkpoint, tasks = (
        read_checkpoint(path),
        [{"name": name, "gym": "marking:Target-v0"} for name in ("left", "right")],
    )
    write_checkpoint(path, replace(checkpoint, config=toy_config({"tasks": tasks})))
    assert "--trust-imports" in lab.call("collectors.evaluate", "--checkpoint", path).finish(2).output
    assert not (lab.folder / "imported").exists()

    more = ["--trust-imports", "--episodes", "3", "--seed", "9", "--json"]
    score = lab.call("collectors.evaluate", "--checkpoint", path, *more).json()
    assert (lab.folder / "imported").exists()
    assert (score["tasks"]["left"]["episodes"], score["plan"]["seed"], score["repeats_record"]) == (3, 9, None)


def test_an_export_is_a_plain_state_dict(lab):
    path = write_toy_checkpoint(lab.folder / "file")
    lab.call("mtsac.export", path, "out.pt").finish()
    torch.testing.assert_close(
        torch.load(lab.folder / "out.pt"), mtsac.load_policy(path).model.state_dict(), atol=0, rtol=0
    )


def test_a_new_run_starts_from_a_saved_policy_with_tasks_matched_by_name(lab):
    parent = write_toy_checkpoint(lab.folder / "parent", version=5)
    tasks = [toy("new"), toy("right", goal=0.5)]
    trainer = lab.inline({"tasks": tasks, "eval.keep_top": 9, "train.total_steps": 300}, "--init-from", parent).finish()
    assert "matched by name: 1; new: new" in trainer.output
    first = mtsac.load_policy(lab.run / "top" / "version-0.safetensors")
    assert first.episode("right")(np.ones(2)) == mtsac.load_policy(parent).episode("right")(np.ones(2))
    assert_earns_its_score(lab.best)

    assert "the actor stands still for 2 updates" in trainer.output  # of the 10 in so short a run
    lab.inline(
        {"train.total_steps": 300, "train.actor_freeze_updates": 10}, "--init-from", parent, run="still"
    ).finish()
    for run, moved in ((lab.run, True), (lab.folder / "still", False)):
        before, after = (read_checkpoint(path).snapshot.tensors for path in (parent, run / lab.final.name))
        assert np.array_equal(before["actor.trunk.layers.0.bias"], after["actor.trunk.layers.0.bias"]) != moved


@pytest.mark.parametrize("redirection", [">&-", ">/dev/full"])
def test_a_result_that_cannot_be_printed_is_a_failure_without_a_traceback(lab, redirection):
    path = write_toy_checkpoint(lab.folder / "file")
    command = lab.start("sh", "-c", f'"$0" -m mtsac.inspect_checkpoint "$1" {redirection}', sys.executable, path)
    assert command.finish(1).output.startswith("error: cannot write to standard output")
    assert command.output.count("\n") == 1


def test_load_policy_warns_when_a_tasks_packages_have_changed(lab, caplog):
    path = write_toy_checkpoint(lab.folder / "file")
    mtsac.load_policy(path)
    assert not caplog.messages
    write_checkpoint(path, replace(read_checkpoint(path), origin=Origin({"gymnasium": "0.29"})))
    mtsac.load_policy(path)
    assert "and 0.29 then" in caplog.text
