"""Checkpoints and resume states: damage is noticed, newer formats are refused, and no version number repeats."""

import json
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from helpers import learner_of, write_toy_checkpoint
from mtsac import InputError
from mtsac.records.migration import FORMAT
from mtsac.store import checkpoint as checkpoints
from mtsac.store import resume
from mtsac.store.checkpoint import read_checkpoint, write_checkpoint
from mtsac.store.resume import ResumeStates, VersionNumbers


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write_toy_checkpoint(tmp_path_factory.mktemp("store") / "whole.safetensors")


def facts(checkpoint):
    tensors = {name: array.tobytes() for name, array in checkpoint.snapshot.tensors.items()}
    return replace(checkpoint, snapshot=replace(checkpoint.snapshot, tensors=tensors))


@settings(max_examples=150)
@given(st.data(), st.integers(0, 8))
@pytest.mark.libraries
def test_a_damaged_checkpoint_is_refused_or_unchanged(whole, data, bit):
    content = bytearray(whole.read_bytes())
    at = data.draw(st.integers(0, len(content) - 1))
    if bit == 8:
        del content[at:]
    else:
        content[at] ^= 1 << bit
    (damaged := whole.with_name("damaged")).write_bytes(content)
    try:
        read = read_checkpoint(damaged)
    except InputError:
        return
    assert facts(read) == facts(read_checkpoint(whole))


def test_a_score_cannot_be_saved_with_other_weights(whole, tmp_path):
    other = read_checkpoint(write_toy_checkpoint(tmp_path / "other", version=8))
    with pytest.raises(ValueError, match="score is of version 7"):
        write_checkpoint(tmp_path / "mixed", replace(read_checkpoint(whole), snapshot=other.snapshot))
    assert not (tmp_path / "mixed").exists()


def test_foreign_and_newer_checkpoints_are_refused_clearly(tmp_path, monkeypatch):
    safetensors.numpy.save_file({"weight": np.zeros(2)}, tmp_path / "foreign")
    monkeypatch.setattr(checkpoints, "FORMAT", FORMAT + 1)
    write_toy_checkpoint(tmp_path / "newer")
    for name, words in (("foreign", "no mtsac record"), ("newer", "Upgrade mtsac"), ("missing", "No such file")):
        with pytest.raises(InputError, match=words):
            read_checkpoint(tmp_path / name)


def restored(states):
    found = []
    states.restore(lambda values, arrays: found.append((values["n"], arrays["data"].tolist())), None)
    return found[0]


@settings(max_examples=80)
@given(st.data(), st.integers(0, 8))
@pytest.mark.libraries
def test_a_damaged_resume_state_gives_itself_whole_or_the_one_before(tmp_path_factory, data, bit):
    folder = tmp_path_factory.mktemp("states")
    states = ResumeStates(folder)
    for n in range(3):
        states.save({"n": n}, {"data": np.full(20, n)})
    earlier, newest = sorted(folder.iterdir())  # only two are kept
    assert restored(states) == (2, [2] * 20)
    content = bytearray(newest.read_bytes())
    at = data.draw(st.integers(0, len(content) - 1))
    newest.write_bytes(content[:at] + (b"" if bit == 8 else bytes([content[at] ^ 1 << bit]) + content[at + 1 :]))
    found = restored(states)
    assert found in [(1, [1] * 20), (2, [2] * 20)]
    assert (earlier.exists(), newest.exists()) == (True, found[0] == 2)  # a damaged one leaves the rotation


def test_a_newer_resume_state_is_refused_and_not_skipped(tmp_path, monkeypatch):
    states = ResumeStates(tmp_path)
    states.save({"n": 0}, {"data": np.zeros(1)})
    monkeypatch.setattr(resume, "FORMAT", FORMAT + 1)
    states.save({"n": 1}, {"data": np.zeros(1)})
    with pytest.raises(InputError, match="Upgrade mtsac"):
        restored(states)


def test_a_newer_run_folder_is_refused_and_left_alone(lab):
    lab.run.mkdir()
    (lab.run / "run.json").write_text(json.dumps({"format": FORMAT + 1}))
    assert "Upgrade mtsac" in lab.inline().finish(2).output
    assert [path.name for path in lab.run.iterdir()] == ["run.json"]


def test_saving_a_full_replay_copies_little_of_it(tmp_path):
    tasks = [{"name": str(task), "gym": "toys:Target-v0", "kwargs": {"shape": [45]}} for task in range(50)]
    learner = learner_of({"tasks": tasks})
    rows = learner.replay.tensors["numbers"].zero_().numpy()[:, :5000]
    for ring in learner.replay.rings:
        ring.added = ring.capacity
    tracemalloc.start()
    state = learner.state()
    ResumeStates(tmp_path).save({}, state)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # tracemalloc does not see the copies that torch makes.
    assert all(np.shares_memory(state[f"replay.{task}.numbers"], rows) for task in range(50))
    assert peak < rows.nbytes / 10 < next(tmp_path.glob("state-*")).stat().st_size


def test_no_version_number_is_given_out_twice(tmp_path):
    taken = []
    for count, clean_stop in ((3, False), (1500, True), (2, False), (1, False)):
        numbers = VersionNumbers(SimpleNamespace(next_version=tmp_path / "next"))
        taken += [numbers.take() for _ in range(count)]
        if clean_stop:
            numbers.close()
    assert taken == sorted(set(taken))
