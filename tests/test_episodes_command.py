"""`mtsac episodes` lists and shows episodes, and drops or relabels those of a run."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import imageio_ffmpeg
import msgspec
import numpy as np
import pytest
from PIL import Image
from test_own_loop import episode_of
from test_rebuilt_replay import ARM, ROBOT, Start, recording

import mtsac
from collectors.client import CollectorClient
from forking import fork_trainer
from helpers import TESTS, contents, toy_config, wait_until
from loops import OWN, SEEN, UNSCORED, count_kept, data_folder, play, started, stop
from mtsac.datasets.browsing import Browser
from mtsac.datasets.journal import Journal
from mtsac.records.experience import checked_info
from mtsac.store.checkpoint import read_checkpoint
from mtsac.store.run_folder import RunFolder
from mtsac.wire import episode_file

LEROBOT = TESTS / "data" / "datasets" / "lerobot-v2"


def episodes(lab, *arguments, path=None):
    return lab.call("mtsac", "episodes", path or lab.run, *arguments)


def column(lab, key, path=None):
    return [row[key] for row in episodes(lab, "--json", path=path).json()]


def flagged(success, pays=1.0, **changes):
    """Return an episode whose only reward is for its success."""
    return recording(success=success, rewards=np.append(np.zeros(9), pays * success), **changes)


def store(lab, *recordings, settings=ROBOT):
    journal = Journal(RunFolder(lab.run), toy_config(settings))
    for episode in recordings:
        journal.add(episode)
    journal.publish()
    return lab.run / "episodes"


def test_a_run_is_listed_in_order_of_arrival_and_a_damaged_episode_is_marked(lab):
    settings = ROBOT | {"tasks": [ARM, ARM | {"name": "a"}]}
    path = store(lab, flagged(True, corrected=[1, 2]), flagged(False, task="a"), flagged(True), settings=settings)
    max(data_folder(lab.run).glob("0*.hdf5")).write_bytes(b"torn")
    assert [line.split() for line in episodes(lab, path=path).finish().output.splitlines()[:4]] == [
        ["index", "task", "steps", "expert_steps", "return", "success"],
        ["0", "arm", "10", "2", "1", "true"],
        ["1", "a", "10", "0", "0", "false"],
        ["2", "arm", "10", "-", "-", "-", "damaged"],
    ]


def test_a_dataset_is_listed_without_its_videos_and_its_text_stays_text(lab):
    path = shutil.copytree(LEROBOT, lab.folder / "data")
    steps = [len(episode) for episode in mtsac.read_episodes(path)]
    for video in path.rglob("*.mp4"):
        video.write_bytes(b"not a video")
    task = column(lab, "task", path)[0]
    for file in path.glob("meta/*.jsonl"):
        file.write_text(file.read_text().replace(task, r"007\n\u001b[31m"))
    assert (column(lab, "steps", path), any(column(lab, "damaged", path))) == (steps, False)
    table = episodes(lab, path=path).finish().output
    assert (r"007\n\x1b[31m" in table, table.count("\n")) == (True, 1 + len(steps))


def test_show_writes_a_plot_and_a_clip_of_every_camera(lab):
    cameras = {"wrist": {"shape": [3, 16, 16], "dtype": "uint8"}, "depth": {"shape": [32, 64], "low": 0, "high": 2}}
    task = {"name": "arm", "external": ARM["external"] | {"observation": cameras | {"$x_$": {"shape": [3]}}}}
    wrist = np.zeros((11, 3, 16, 16), np.uint8)
    wrist[:, 0] = 255
    depth = np.linspace(1, 2, 11, dtype=np.float32)[:, None, None] * np.ones((32, 64), np.float32)
    observations = {"wrist": wrist, "depth": depth, "$x_$": np.ones((11, 3), np.float32)}
    recordings = [recording(observations=observations, corrected=steps) for steps in ([3, 4, 5], [])]
    path = store(lab, *recordings, settings=ROBOT | {"tasks": [task]})
    episodes(lab, "--show", 0, "--show", 1, "--out", "clips", path=path).finish()

    def shaded_pixels(index):
        red, green, _ = np.array(Image.open(lab.folder / f"clips/episode-{index}.png").convert("RGB"), int).T
        return ((red > 200) & (green > red + 10)).sum()

    assert shaded_pixels(0) > 20_000 > shaded_pixels(1)
    clip = imageio_ffmpeg.read_frames(str(lab.folder / "clips/episode-0.mp4"))
    assert next(clip)["size"] == (768, 256)
    frames = np.array([np.frombuffer(frame, np.uint8).reshape(256, 768, 3) for frame in clip])
    assert frames[:, 200, 100, 0] == pytest.approx(np.linspace(0, 255, 11), abs=8)
    assert frames[5, 200, 700] == pytest.approx([255, 0, 0], abs=8)


def test_edits_change_no_episode_reach_a_copys_readers_and_can_be_undone(lab):
    path = store(lab, flagged(True), flagged(True, purpose="demonstration", corrected=range(10)), flagged(False))
    before = contents(lab.run)
    episodes(lab, "--drop", 0, "--success", "1=false", "--success", "2=true", path=path).finish()
    assert contents(lab.run).items() >= before.items()
    copy = shutil.copytree(path, lab.folder / "copy")
    read = [(episode.success, episode.rewards.sum(), episode.expert.sum()) for episode in mtsac.read_episodes(copy)]
    assert read == [(False, 0, 0), (True, 1, 0)]
    assert (column(lab, "dropped", copy), column(lab, "return", copy)) == ([True, False, False], [1, 0, 1])
    episodes(lab, "--keep", 0, "--success", "1=true", "--success", "2=stored", path=path).finish()
    assert contents(lab.run) == before


def test_a_relabelled_episode_keeps_rewards_that_are_not_just_its_flag(lab):
    path = store(lab, flagged(True, pays=10), flagged(False))
    assert "keeps its rewards" in episodes(lab, "--success", "0=false", "--success", "1=true", path=path).output
    assert (column(lab, "success", path), column(lab, "return", path)) == ([False, True], [10, 0])


def test_edits_at_the_same_time_are_all_kept(lab):
    path = store(lab, *(flagged(True) for _ in range(8)))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda index: Browser(path).edit([index], [], {}), range(8)))
    assert column(lab, "dropped", path) == [True] * 8


@pytest.mark.parametrize(
    ("path", "arguments", "words"),
    [
        (None, ["--drop", 0, "--drop", 1], "no episode 1"),
        (None, ["--show", -1], "no episode -1"),
        (None, ["--drop", 0, "--keep", 0], "both"),
        (None, ["--success", "0=maybe"], "12=false"),
        (None, ["--success", "0=true", "--success", "0=false"], "two different labels"),
        (None, ["--out", "clips"], "--show"),
        (LEROBOT, ["--drop", 1, "--drop", 0], "exclude: [0, 1]"),
        (LEROBOT, ["--success", "0=false"], "map: "),
    ],
)
def test_a_request_that_cannot_be_met_is_refused_and_changes_nothing(lab, path, arguments, words):
    stored = store(lab, flagged(True))
    before = contents(path or stored)
    assert words in episodes(lab, *arguments, path=path or stored).finish(2).output
    assert contents(path or stored) == before


def test_a_damaged_list_of_edits_is_refused_and_not_ignored(lab):
    path = store(lab, flagged(True))
    (data_folder(lab.run) / "edits.json").write_text('{"0": {"droped": true}}')
    assert "delete it to undo" in episodes(lab, path=path).finish(2).output


def test_edits_reach_replay_and_its_reward_scale_at_the_next_resume(lab):
    first = Start(lab.run)
    for episode in (flagged(True, pays=1e6), flagged(True), flagged(False)):
        first.receive(episode)
    first.save()
    Browser(lab.run / "episodes").edit([0], [], {2: True})
    second = Start(lab.run).save()
    assert (len(second.rows), second.replay.rings[0].solved.sum(), second.training.pacing.steps) == (20, 20, 30)
    assert sum(reward == 1 for _, _, _, reward, *_ in second.rows) == 2
    assert second.replay.rewards.factors()[0] == pytest.approx(1e6 * first.replay.rewards.factors()[0])
    Browser(lab.run / "episodes").edit([], [0], {2: None})
    assert Start(lab.run).rows == first.rows


def test_a_live_run_stores_a_loops_info_can_be_edited_and_records_the_edits_in_its_checkpoints(lab):
    info = {"operator": "Zoë", "cube": np.float32([0.5, 1]), "tries": {"grasp": np.int64(2)}, "note": None}
    plain = {"operator": "Zoë", "cube": [0.5, 1], "tries": {"grasp": 2}, "note": None}
    trainer = started(lab)
    with CollectorClient(lab.run) as client:
        for number, episode in zip(range(3), client.episodes(), strict=False):
            play(episode, info=info if number == 1 else None)
            wait_until(lambda count=number + 1: count_kept(lab.run) == count)
            if number == 0:
                episodes(lab, "--drop", 0).finish()
    stop(trainer)
    assert column(lab, "info") == [{}, plain, {}]
    assert next(mtsac.read_episodes(lab.run)).info.items() >= plain.items()

    fork_trainer(lab, UNSCORED | {"train.total_steps": 12}).finish()
    (given,) = read_checkpoint(lab.final).origin.given
    assert (given.describe(), lab.latest("replay")) == ("1 stored episode dropped or relabelled", 8)
    undone = msgspec.structs.replace(given, episodes=0)
    assert read_checkpoint(lab.final).origin.with_given([undone]).given == ()


@pytest.mark.parametrize(
    ("info", "words"),
    [
        ("fine", "must be a dict"),
        ({"a": {1: 2}}, r"every key of `info\['a'\]`"),
        ({"a": [0, float("nan")]}, r"info\['a'\]\[1\]` must be a finite number"),
        ({"a": b"bytes"}, "not b'bytes'"),
        ({"a": "x" * 70_000}, "the limit is 65,536"),
        ({"a": np.zeros((480, 640, 3))}, "921,600 values"),
        ({"a": json.loads("[" * 9 + "]" * 9)}, "nested"),
        ({"has_rewards": False}, "another name"),
    ],
)
def test_info_that_is_not_plain_and_small_is_refused_and_the_episode_can_still_end(info, words):
    episode, handed = episode_of(OWN)
    with pytest.raises(ValueError, match=words):
        play(episode, info=info)
    episode.end(SEEN, success=True, info={"a": (1, 2)})
    assert handed[0][0].info == checked_info({"a": [1, 2]}) == {"a": [1, 2]}


def test_an_outbox_file_from_before_episodes_had_info_still_opens():
    trailer = {"id": "0" * 32, "task": "arm", "purpose": "score", "version": 1, "columns": [], "action_shape": [1]}
    trailer |= {"rewards": b"", "terminated": False, "success": None, "cut": False, "claim": None}
    assert episode_file.decode(memoryview(episode_file.encode_end(trailer, 0)))[0].info == {}
