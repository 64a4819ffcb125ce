"""A client's ended episode reaches its own run exactly once, despite bad links, full disks, restarts and copies."""

import json
import resource
import shutil
import sys
import threading
import tracemalloc
import uuid
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np
import pytest
from msgspec.structs import replace

import mtsac
from benchmarks.bad_link import BadLink
from collectors.client import CollectorClient
from forking import fork_trainer
from helpers import TESTS, toy_config, wait_until
from loops import (
    ARM,
    OWN,
    SEEN,
    SPACES,
    UNSCORED,
    count_kept,
    data_folder,
    deliver,
    kept,
    outbox_of,
    play,
    run_with_waiting_episodes,
    started,
    stop,
)
from mtsac.datasets.journal import Journal
from mtsac.datasets.readers import read_episodes
from mtsac.machine import state_folder
from mtsac.records.experience import Recording
from mtsac.store.checkpoint import read_checkpoint
from mtsac.store.run_folder import RunFolder

NOISY = {"joints": {"shape": [2]}, "noise": {"shape": [30_000], "dtype": "uint16"}}
NOISY_RUN = UNSCORED | {"tasks": [{"name": "arm", "external": SPACES | {"observation": NOISY}}]}
NOISY_RUN |= {"policy.sees": ["joints"], "sac.replay_size": 50}
LOG_EVERY_STATUS = "import mtsac.service.display as display; display._LINE_SECONDS = 0"


def play_noise(episode):
    """Play an episode of 300 kB that cannot be compressed, and return its noise."""
    noise = np.random.default_rng(0).integers(2**16, size=(5, 30_000))
    for row in noise[:-1]:
        episode.act({"joints": [0, 0], "noise": row})
    episode.end({"joints": [0, 0], "noise": noise[-1]}, success=True)
    return noise


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"bytes_a_second": 20_000}, {"bytes_a_connection": 40_000}])
def test_an_episode_crosses_a_slow_or_flapping_link_and_little_is_sent_twice(lab, limit):
    started(lab, NOISY_RUN)
    with closing(BadLink(lab.run / "connection.json", lab.folder / "robot.json")) as link:
        vars(link).update(limit)
        with CollectorClient(link.file) as client:
            noise = play_noise(next(client.episodes(demonstrations=1)))
    wait_until(lambda: count_kept(lab.run))
    assert np.array_equal(kept(lab.run)[0].observations["noise"], noise)
    assert 300_000 < link.carried_up < 500_000
    assert link.cuts > 5 or "bytes_a_second" in limit


def test_weights_cross_a_link_that_is_cut_long_before_they_are_through(lab):
    started(lab, UNSCORED | {"network.hidden": [256, 256]})
    with closing(BadLink(lab.run / "connection.json", lab.folder / "robot.json")) as link:
        link.bytes_a_connection = 40_000
        with CollectorClient(link.file) as client:
            assert next(client.episodes()).version == 0
    assert link.cuts > 5


@pytest.mark.slow
def test_a_worker_joins_over_a_link_on_which_one_answer_takes_longer_than_its_first_timeout(lab):
    trainer = fork_trainer(lab, {"workers.collectors": 0, "network.hidden": [128, 128], "train.total_steps": 10**6})
    trainer.wait_until((lab.run / "connection.json").exists)
    with closing(BadLink(lab.run / "connection.json", lab.folder / "far.json")) as link:
        link.bytes_a_second = 5000  # the weights take 70 kB
        lab.worker("collect", "--trust-imports", connect=link.file)
        trainer.wait_until(lambda: lab.latest("env_steps"))


@pytest.mark.slow
def test_a_transfer_goes_on_where_it_stopped_after_both_sides_were_restarted(lab):
    trainer = started(lab, NOISY_RUN)
    with closing(BadLink(lab.run / "connection.json", lab.folder / "robot.json")) as link:
        link.bytes_a_second = 30_000
        with CollectorClient(link.file) as client:
            noise = play_noise(next(client.episodes(demonstrations=1)))
            wait_until(lambda: sum(file.stat().st_size for file in lab.run.glob("resume/incoming/*")) > 150_000)
            trainer.kill()
            trainer.wait()
        link.bytes_a_second = 1e9
        link.carried_up = 0
        started(lab, NOISY_RUN)
        deliver(link.file)
    wait_until(lambda: count_kept(lab.run))
    assert np.array_equal(kept(lab.run)[0].observations["noise"], noise)
    assert link.carried_up < 200_000
    assert not list(lab.run.glob("resume/incoming/*"))


def test_the_clients_memory_does_not_grow_with_an_episodes_length(lab):
    camera = {"observation": {"shape": [240, 320, 3], "dtype": "uint8"}, "max_steps": 2000}
    started(lab, UNSCORED | {"tasks": [{"name": "arm", "external": SPACES | camera}], "sac.replay_size": 2000})
    frame = np.zeros((240, 320, 3), np.uint8)
    with CollectorClient(lab.run) as client:
        episode = next(client.episodes(demonstrations=1))
        tracemalloc.start()
        for step in range(1300):  # 300 MB, and more than one slice of features
            episode.act(frame + np.uint8(step % 256))
        episode.end(frame, success=True)
        wait_until(lambda: not outbox_of(client).waiting)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 30e6
    wait_until(lambda: count_kept(lab.run) and lab.latest("replay") == 1300)
    with h5py.File(data_folder(lab.run) / "main_data.hdf5") as file:
        assert file["episode_0/observations"][:, 5, 7, 1].tolist() == [*(step % 256 for step in range(1300)), 0]


def test_every_dtype_and_name_that_a_config_accepts_arrives_as_it_was(lab):
    dtypes = "bool", "uint16", "uint32", "uint64", "int8", "int", "float16", "double", ">f4"
    keys = {f"Größe {dtype}.": {"shape": [2], "dtype": dtype} for dtype in dtypes} | {"shape": {"shape": []}}
    started(lab, UNSCORED | {"tasks": [{"name": "../é arm", "external": SPACES | {"observation": keys}}]})
    seen = {name: np.ones(space["shape"], space.get("dtype")) for name, space in keys.items()}
    seen["Größe uint64."] = np.array([2**64 - 1, 2**63 + 1], np.uint64)
    with CollectorClient(lab.run) as client:
        play(next(client.episodes()), seen=seen)
    wait_until(lambda: count_kept(lab.run) and lab.latest("env_steps") == 4)
    (folder,) = lab.run.glob("episodes/*")
    stored = kept(lab.run, folder.name)[0].observations
    assert {name: rows[-1].tolist() for name, rows in stored.items()} == {k: v.tolist() for k, v in seen.items()}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        *(({"observation": {name: {}, "b": {}}}, "cannot be stored") for name in (".", "..", "", "a/b", "a\0")),
        *(({"observation": {"dtype": dtype}}, "is not bool, or") for dtype in ("complex64", "longdouble", "U3", "O")),
        ({"observation": {"shape": [100_000, 100_000]}}, "the limit is"),
        ({"observation": {"shape": [1] * 40}}, "more than 30 axes"),
        ({"action": {"choices": [3, 2, 2], "shape": [2]}}, "one count for all entries, or one for each"),
        ({"action": {"shape": [1], "low": -1e35, "high": 1e35}}, "a finite `low` and `high`"),
    ],
)
def test_what_could_not_be_delivered_is_refused_when_the_config_is_read(change, words):
    with pytest.raises(mtsac.InputError, match=words):
        mtsac.load_config({"tasks": [{"name": "arm", "external": SPACES | change}]})


def test_a_copy_takes_no_episode_while_the_original_is_in_its_place(lab):
    copy = lab.folder / "copy"
    waiting = run_with_waiting_episodes(lab, backup=copy)
    trainer = started(lab, run=copy)
    deliver(copy)
    stop(trainer)
    assert "is a copy of" in trainer.output
    assert (count_kept(copy), all(file.exists() for file in waiting)) == (1, True)
    ours, theirs = (json.loads((run / "connection.json").read_text()) for run in (lab.run, copy))
    assert ours["worker_secret"] != theirs["worker_secret"]

    shutil.rmtree(lab.run)  # once the copy has taken its place, the episodes are its own
    copy.rename(lab.run)
    started(lab)
    deliver(lab.run)
    wait_until(lambda: count_kept(lab.run) == 4)


@pytest.mark.parametrize("lost", [[], ["connection.json", "resume/trainer.key", "resume/homes.json"]])
def test_a_moved_run_gets_its_episodes_whichever_private_files_were_lost(lab, lost):
    run_with_waiting_episodes(lab)
    moved = lab.run.rename(lab.folder / "moved")
    for name in lost:
        (moved / name).unlink()
    started(lab, run=moved)
    deliver(moved)
    wait_until(lambda: count_kept(moved) == 4)


def test_a_live_client_follows_its_run_to_new_keys(lab):
    trainer = started(lab)
    with CollectorClient(lab.run) as client:
        episode = next(client.episodes())
        stop(trainer)
        (lab.run / "resume" / "trainer.key").unlink()
        play(episode)
        started(lab)
        wait_until(lambda: count_kept(lab.run) == 1)


@pytest.mark.parametrize("has_own_file", [False, True])
def test_a_client_stops_when_its_run_is_replaced(lab, has_own_file):
    trainer = started(lab)
    path = shutil.copy(lab.run / "connection.json", lab.folder) if has_own_file else lab.run
    with CollectorClient(path) as client:
        episodes = client.episodes()
        play(next(episodes))
        stop(trainer)
        shutil.rmtree(lab.run)
        started(lab)
        with pytest.raises(mtsac.MtsacError, match=r"another run|has been replaced"):
            wait_until(lambda: next(episodes).discard())
    assert count_kept(lab.run) == 0


def test_a_robots_run_of_format_3_resumes_and_gets_its_outbox_through_its_old_connection_file(lab):
    shutil.copytree(TESTS / "data" / "format-3-robot", lab.run)
    shutil.copytree(TESTS / "data" / "format-3-outbox", state_folder() / "outbox", dirs_exist_ok=True)
    old = json.loads((lab.run / "connection.json").read_text())
    trainer = lab.python("mtsac.train", "--run-dir", lab.run)
    trainer.wait_for("resuming from 8 steps")
    address = json.loads((lab.run / "connection.json").read_text())["address"]  # the old port may be taken here
    (lab.folder / "robot.json").write_text(json.dumps(old | {"address": address}))
    deliver(lab.folder / "robot.json")
    trainer.wait_until(lambda: count_kept(lab.run) == 8 and lab.latest("env_steps") == 16)
    assert [episode.observations["joints"][0, 0] for episode in kept(lab.run)] == list(range(8))
    assert kept(lab.run)[7].infos["corrected"].tolist() == [False, False, False, True, False]
    stop(trainer)
    given = RunFolder(lab.run).record().origin.given
    assert [(assistance.kind, assistance.episodes, assistance.steps) for assistance in given] == [
        ("loop", 2, 8),
        ("corrections", 4, 4),
    ]
    assert read_checkpoint(lab.best).evaluation.success == 1


# A client whose files cannot grow. Its arguments are the run, the largest file size, the number of episodes and,
# optionally, a file to wait for before the first step.
FULL_DISK = """
import os, resource, sys, time
from collectors.client import CollectorClient
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]), resource.RLIM_INFINITY))
with CollectorClient(sys.argv[1]) as client:
    for episode in client.episodes(demonstrations=int(sys.argv[3])):
        if episode.version is not None:
            break
        print("began", flush=True)
        while len(sys.argv) > 4 and not os.path.exists(sys.argv[4]):
            time.sleep(0.02)
        for step in range(5):
            seen = {"joints": [step, 0], "noise": [step] * 300_000}
            episode.act(seen) if step < 4 else episode.end(seen, success=True)
"""
LARGE = NOISY | {"noise": {"shape": [300_000], "dtype": "uint16"}}
LARGE_RUN = NOISY_RUN | {"tasks": [{"name": "arm", "external": SPACES | {"observation": LARGE}}]}


def test_with_the_robots_disk_full_in_mid_episode_the_episodes_arrive_whole(lab):
    started(lab, LARGE_RUN)
    lab.start(sys.executable, "-c", FULL_DISK, lab.run, 1_500_000, 2).finish()
    wait_until(lambda: count_kept(lab.run) == 2)
    assert kept(lab.run)[1].observations["noise"].mean(1).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("episodes", [1, 2])
def test_with_the_disk_full_and_the_trainer_away_one_episode_is_held_and_no_other_begins(lab, episodes):
    trainer = started(lab, LARGE_RUN)
    go = lab.folder / "go"
    loop = lab.start(sys.executable, "-c", FULL_DISK, lab.run, 2000, episodes, go)
    loop.wait_for("began")
    stop(trainer)
    go.touch()
    loop.wait_for("An episode is kept in memory")
    assert loop.output.count("began") == 1
    if episodes == 1:  # room is made, and then the client is killed
        resource.prlimit(loop.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        outbox = state_folder() / "outbox" / RunFolder(lab.run).record().id
        wait_until(lambda: list(outbox.glob("*.episode")))
        loop.kill()
    started(lab, LARGE_RUN)
    deliver(lab.run)
    wait_until(lambda: count_kept(lab.run) == episodes)


def test_with_the_trainers_disk_full_the_episode_stays_in_the_outbox(lab):
    trainer = started(lab, NOISY_RUN)
    with CollectorClient(lab.run) as client:
        episode = next(client.episodes(demonstrations=1))
        # Only the stored HDF5 file is larger than this.
        resource.prlimit(trainer.pid, resource.RLIMIT_FSIZE, (303_000, 303_000))
        noise = play_noise(episode)
        assert "cannot write" in trainer.finish(1).output
        started(lab, NOISY_RUN)
        wait_until(lambda: count_kept(lab.run))
    assert np.array_equal(kept(lab.run)[0].observations["noise"], noise)


def flip_a_byte(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def test_a_damaged_or_deleted_file_in_the_outbox_is_named_and_costs_only_itself(lab, caplog):
    damaged, empty, _ = run_with_waiting_episodes(lab)
    flip_a_byte(damaged, 3)
    empty.write_bytes(b"")
    trainer = started(lab)
    with CollectorClient(lab.run) as client:
        episodes = client.episodes()
        running = next(episodes)
        wait_until(lambda: not outbox_of(client).waiting)
        stop(trainer)
        play(running)
        play(next(episodes))
        deleted = outbox_of(client).waiting[0].spool.path
        deleted.unlink()
        started(lab)
        wait_until(lambda: not outbox_of(client).waiting)
    wait_until(lambda: count_kept(lab.run) == 3)
    assert all(f"{file} does not reach the run" in caplog.text for file in (damaged, empty, deleted))
    assert damaged.with_suffix(".refused").exists()


def recording(number):
    observations = {"joints": np.full((2, 2), number, "f"), "force": np.zeros(2, np.uint8)}
    steps = {"actions": np.ones((1, 1)), "rewards": np.ones(1), "corrected": np.zeros(1, bool)}
    ending = {"terminated": False, "success": None}
    return Recording(
        id=uuid.uuid4().hex, task="arm", purpose="training", version=0, observations=observations, **steps, **ending
    )


def journal_of(lab, episodes):
    journal = Journal(RunFolder(lab.run), toy_config(OWN))
    for number in range(episodes):
        journal.add(recording(12345 + number))
    journal.publish()
    return journal


def test_a_damaged_or_deleted_stored_episode_is_named_and_costs_only_itself(lab, caplog):
    journal_of(lab, 6)
    _, torn, flipped, deleted, _, newest = sorted(data_folder(lab.run).glob("0*.hdf5"))
    torn.write_bytes(torn.read_bytes()[:2000])
    flip_a_byte(flipped, flipped.read_bytes().index(np.float32(12347).tobytes()))
    deleted.unlink()
    newest.unlink()
    assert [episode.observations["joints"][0, 0] for episode in read_episodes(lab.run / "episodes")] == [12345, 12349]
    assert all(file.name in caplog.text for file in (torn, flipped, deleted, newest))
    caplog.clear()

    journal = journal_of(lab, 0)
    assert [episode.observations["joints"][0, 0] for episode in journal.since(0)] == [12345, 12349]
    journal.publish()
    assert [episode.observations["joints"][0, 0] for episode in kept(lab.run)] == [12345, 12349]
    assert all(file.name in caplog.text for file in (torn, flipped, deleted, newest))
    assert torn.with_suffix(".damaged").exists()
    assert (list(journal.since(6)), journal.count) == ([], 6)  # a saved state has counted the deleted one


def test_files_that_are_damaged_or_deleted_while_the_run_is_live_are_named_and_it_goes_on(lab, caplog):
    journal = journal_of(lab, 3)
    (data_folder(lab.run) / "main_data.hdf5").write_bytes(b"torn")
    deleted = min(data_folder(lab.run).glob("0*.hdf5"))
    deleted.unlink()
    for number in range(3):
        journal.add(recording(number))
        journal.publish()
    journal.drop_missing()
    journal.publish()
    assert (len(list(kept(lab.run))), deleted.name in caplog.text) == (5, True)
    shutil.rmtree(lab.run / "episodes")
    journal.add(recording(7))
    assert (len(list(kept(lab.run))), caplog.text.count("is missing")) == (1, 6)


def test_episodes_that_are_ended_late_count_against_the_budget_meanwhile(lab, monkeypatch):
    monkeypatch.setattr("collectors.external.dispatcher.IDLE_SECONDS", 0)
    trainer = started(lab, UNSCORED | {"train.total_steps": 12}, preamble=LOG_EVERY_STATUS)
    played = []

    def end_them_all():
        trainer.wait_for("waiting for the loop to end its episodes (12 steps so far)")
        for episode in list(played):
            episode.end(SEEN, success=True)

    threading.Thread(target=end_them_all).start()
    with CollectorClient(lab.run) as client:
        for episode in client.episodes():
            played.append(episode)
            for _ in range(4):
                episode.act(SEEN)
    trainer.finish()
    assert (len(played), count_kept(lab.run)) == (3, 3)


def test_what_is_written_for_an_episode_does_not_grow_with_their_number(lab):
    def written():
        return int(Path("/proc/thread-self/io").read_text().split("wchar:")[1].split()[0])

    def cost():
        marks = []
        for _ in range(22):
            marks.append(written())
            journal.add(recording(0))
            journal.publish()
        return written() - marks[2]  # the first two episodes bring both copies of the index up to date

    journal = journal_of(lab, 100)
    early = cost()
    for number in range(500):
        journal.add(recording(number))
    assert cost() < 1.3 * early
    assert len(kept(lab.run)) == 644


def test_a_reader_that_has_the_dataset_open_is_not_disturbed_by_new_episodes(lab):
    journal = journal_of(lab, 40)
    journal.add(recording(0))
    journal.publish()
    with h5py.File(data_folder(lab.run) / "main_data.hdf5") as index:
        for number in range(100):
            journal.add(replace(recording(number), success=True))
            journal.publish()
        assert [index[f"episode_{number}/rewards"][0] for number in range(len(index))] == [1] * 41
    assert kept(lab.run)[140].observations["joints"][0, 0] == 99


def test_a_fast_loop_waits_for_the_learner_keeps_to_the_budget_and_the_run_says_what_it_waits_for(lab):
    settings = UNSCORED | {"train.total_steps": 60, "train.updates_per_step": 15, "train.max_debt": 50}
    settings |= {"network.critic_hidden": [16], "log.every_seconds": 0.05}
    trainer = started(lab, settings, preamble=LOG_EVERY_STATUS)
    played = 0
    trainer.wait_for("waiting for a loop to join")
    with CollectorClient(lab.run) as client:
        for episode in client.episodes():
            played += len(play(episode))
    assert played == 60
    assert "waiting for the learner:" in trainer.finish().output
    # Of the 900 updates, the learner never owes more than `max_debt` and those of six episodes.
    assert max(row["debt"] for row in lab.metrics()) <= 50 + 6 * 4 * 15


def test_without_its_trainer_a_loop_keeps_to_the_budget_and_goes_on_only_for_a_while(lab, monkeypatch, caplog):
    trainer = started(lab, UNSCORED | {"train.total_steps": 20})
    played = []
    with CollectorClient(lab.run) as client:
        episodes = client.episodes()
        first = next(episodes)
        trainer.kill()
        monkeypatch.setattr("collectors.external.dispatcher.AWAY_SECONDS", 0)
        play(first)
        wait_until(client._link.dispatcher.trainer_is_away)
        loop = threading.Thread(target=lambda: played.extend(map(play, episodes)))
        loop.start()
        wait_until(lambda: "The loop waits for it" in caplog.text)
        assert not played
        monkeypatch.undo()
        wait_until(lambda: len(played) == 4)
        started(lab, UNSCORED | {"train.total_steps": 20}).finish()
        loop.join()
    assert (len(played), count_kept(lab.run)) == (4, 5)


@pytest.mark.parametrize("is_held", [False, True])
def test_a_scored_episode_that_is_not_ended_is_asked_for_again_and_a_late_end_stores_it(lab, monkeypatch, is_held):
    monkeypatch.setattr("collectors.external.dispatcher.IDLE_SECONDS", 1 if is_held else 10**6)
    trainer = fork_trainer(lab, OWN | {"train.total_steps": 60, "eval.every_steps": 20, "eval.episodes": 2})
    unended = []
    played = 0
    with CollectorClient(lab.run) as client:
        for episode in client.episodes():
            if episode.scored and not unended:
                episode.act(SEEN)
                unended.append(episode if is_held else None)
                continue
            if is_held and lab.evaluations() and not unended[0].over:
                unended[0].end(SEEN, success=False)
            played += bool(play(episode))
    trainer.finish()
    assert {(row["success"], row["tasks"]["arm"]["void"]) for row in lab.evaluations()} == {(1, 0)}
    assert count_kept(lab.run) == played + is_held


ENCODER = """
import torch
class Mean(torch.nn.Module):
    def __init__(self, inputs, outputs, tasks, parts):
        super().__init__()
        self.last = torch.nn.Linear(1, outputs)
    def forward(self, features, task):
        return self.last(FACTOR * features["image"].mean((1, 2, 3))[:, None])
FACTOR = 1
"""


@pytest.mark.parametrize("has_the_folder", [False, True])
def test_a_loop_whose_own_encoder_was_edited_is_refused(lab, has_the_folder):
    file = lab.folder / "seeing.py"
    file.write_text(ENCODER)
    camera = {"observation": {"shape": [8, 8, 3], "dtype": "uint8"}}
    started(lab, UNSCORED | {"tasks": [ARM | {"external": SPACES | camera}], "network.encoder": "seeing:Mean"})
    file.write_text(ENCODER.replace("FACTOR = 1", "FACTOR = -1"))
    path = lab.run if has_the_folder else shutil.copy(lab.run / "connection.json", lab.folder)
    script = "from collectors.client import CollectorClient; next(CollectorClient(sys.argv[1]).episodes())"
    loop = lab.start(sys.executable, "-c", f"import sys{', seeing' * has_the_folder}; {script}", path)
    assert "the code of 'seeing' differs" in loop.finish(1).output
