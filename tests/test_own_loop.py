"""External tasks: a user's own loop, and hardware behind a Gymnasium class."""

import json
import signal
import sys
import threading
import uuid
import zlib

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

import mtsac
from collectors.client import CollectorClient
from collectors.external.dispatcher import Assignment
from collectors.external.episode import LiveEpisode
from forking import fork_trainer
from helpers import fresh_snapshot, stored_rows, toy, toy_config, train, wait_until
from loops import ARM, OWN, SEEN, SPACES, count_kept, kept, outbox_of, play
from mtsac.acting.policy import Policy
from mtsac.machine import state_folder
from mtsac.records.experience import Gradients
from mtsac.records.scores import Plan
from mtsac.store.checkpoint import read_checkpoint
from mtsac.wire import episode_file
from mtsac.wire.client import Client
from mtsac.wire.messages import ClientReply, ClientRequest, EvalJobRef, Evaluate, Piece


class HandedIn(list):
    """The recording and the job of each episode that has ended. `content` is the last episode's file."""

    def take(self, assignment, spool):
        self.content = spool.read(0, spool.size)
        self.append(episode_file.decode(memoryview(self.content)))


def episode_of(settings=OWN, claim=None, weights=None):
    """Return a live episode that no trainer is behind, and the list that it is handed in to."""
    config = toy_config(settings)
    handed = HandedIn()
    policy = Policy(fresh_snapshot(config, version=3))
    if weights is not None:
        policy.tensors["actor.head.task_bias"][:] = weights
    job = claim and Evaluate(claim.job, Plan(1, 0, 4, False), 0, 0, 1)
    return LiveEpisode(config, Assignment(0, policy, job, claim), state_folder() / "scratch", handed.take), handed


def test_an_episode_holds_what_was_executed_with_rewards_where_they_were_put():
    episode, handed = episode_of()
    joints = np.float32([1, 2])
    own = []
    for step in range(3):
        own.append(episode.act({"joints": joints, "force": step}).item())
        joints += 1  # in place, as drivers do
    assert episode.correct([9]).tolist() == [4]
    episode.reward(1)
    episode.reward(2, step=0)
    episode.reward(0.5)
    threading.Thread(target=episode.end, args=[SEEN], kwargs={"success": True}).start()
    recording = wait_until(lambda: handed)[0][0]
    assert (recording.actions[:, 0].tolist(), recording.corrected.tolist()) == ([*own[:2], 4], [False, False, True])
    assert recording.observations["joints"].tolist() == [[1, 2], [2, 3], [3, 4], [0.5, 1]]
    assert (recording.rewards.tolist(), recording.version, recording.outcome(0).success) == ([2, 0, 1.5], 3, False)
    with pytest.raises(RuntimeError, match="after the episode has ended"):
        episode.act(SEEN)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda episode: episode.act({"joints": [1, 2, 3], "force": 1}), r"key 'joints' has shape \(3,\)"),
        (
            lambda episode: episode.act({"joints": [1, np.nan], "force": 1}),
            "key 'joints' has a value that is not finite",
        ),
        (lambda episode: episode.act({"joints": [1, 2], "force": 300}), "key 'force' .* uint8 cannot hold"),
        (lambda episode: episode.act({"joints": [1, 2]}), "key 'force' is missing"),
        (lambda episode: episode.act({"joints": "ab", "force": 1}), "key 'joints' is no array"),
        (lambda episode: episode.correct([np.inf]), "a correction .* must be finite"),
        (lambda episode: episode.reward(np.nan), "must be finite"),
        (lambda episode: episode.reward(1, step=1), "there is no step 1"),
        (lambda episode: episode.end(SEEN), "needs `success` or rewards"),
        *(
            (lambda episode, flag=flag: episode.end(SEEN, success=flag), "`success` must be True, False, 0, 1 or None")
            for flag in ("n", "1", 0.2, 2, -1, np.nan, [True], np.array([1]), b"")
        ),
        (lambda episode: episode.end(SEEN, terminated="no", success=True), "`terminated` must be"),
        (lambda episode: episode.end(None, success=True), "'joints' is missing"),
    ],
)
def test_a_wrong_call_raises_at_once_and_changes_nothing(call, words):
    episode, handed = episode_of()
    episode.act(SEEN)
    with pytest.raises(ValueError, match=words):
        call(episode)
    for _ in range(3):
        episode.act(SEEN)
    with pytest.raises(ValueError, match="max_steps: 4"):
        episode.act(SEEN)
    episode.end(SEEN, success=True)
    assert handed[0][0].rewards.tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("flag", [True, False, 1, 0, np.True_, np.False_, np.int64(1), 1.0])
def test_success_is_a_boolean_of_any_type(flag):
    episode, handed = episode_of()
    play(episode, success=lambda actions: flag)
    assert handed[0][0].success is bool(flag)


@pytest.mark.parametrize(("weights", "action"), [(np.nan, 0), (1e30, 4)])
def test_an_action_is_finite_and_within_bounds_whatever_the_weights(weights, action):
    assert episode_of(weights=weights)[0].act(SEEN).tolist() == [action]


def test_a_scored_episode_has_no_noise_and_help_or_a_discard_makes_it_void():
    claim = EvalJobRef("start", 1, "")
    outcomes = []
    for spoil in (lambda episode: None, lambda episode: episode.correct([1]), LiveEpisode.discard):
        episode, handed = episode_of(claim=claim)
        assert episode.act(SEEN) == episode._policy.episode("arm")(SEEN)
        spoil(episode)
        if not episode.over:
            episode.end(SEEN, success=True)
        outcomes.append(handed[0][0].outcome(0))
        assert handed[0][1].digest == episode._policy.digest
    assert [(bool(outcome.success), outcome.void) for outcome in outcomes] == [
        (True, False),
        (False, True),
        (False, True),
    ]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tasks": [{"name": "a", "external": SPACES | {"action": {"shape": [1]}}}]}, "needs a shape with a finite"),
        ({"tasks": [{"name": "a", "external": SPACES | {"observation": {"shap": [1]}}}]}, "unknown field `shap`"),
        ({"tasks": [ARM | {"wrappers": [{"class": "gymnasium.wrappers:ClipAction"}]}]}, "no `gym`, `kwargs` or"),
        ({"algorithm": "a3c", "train.updates_per_step": 0}, "cannot learn from the episodes of a loop"),
        ({}, "which an inline run does not have"),
    ],
)
def test_what_cannot_work_is_refused(lab, settings, words):
    assert words in lab.inline(OWN | settings).finish(2).output


def test_by_default_no_worker_starts_nothing_is_random_and_scores_take_a_sixth_at_most():
    config = mtsac.load_config({"tasks": [ARM]})
    assert (config.workers.collectors, config.workers.evaluators, config.train.warmup_steps) == (0, 0, 0)
    assert config.eval.every_steps == 5 * config.eval.episodes * 4


# A client that loads no heavy library. After its first episode, it waits until the file in its second argument exists.
LIGHT = """
import os, sys, time
from collectors.client import CollectorClient
with CollectorClient(sys.argv[1], tasks=["game"]) as client:
    for episode in client.episodes():
        assert episode.act([0.0]) in range(3)
        episode.end([1.0], success=True)
        while not os.path.exists(sys.argv[2]):
            time.sleep(0.02)
assert not {"torch", "mujoco", "toys"} & sys.modules.keys()
"""


def test_two_loops_and_a_simulator_train_one_policy_whose_score_is_of_one_version(lab):
    game = {"name": "game", "external": {"observation": {"shape": [1]}, "action": {"choices": 3}, "max_steps": 1}}
    settings = {"tasks": [game, game | {"name": "other"}, toy("pick", "Pick", goal=1)], "eval.episodes": 3}
    settings |= {"train.total_steps": 400, "eval.every_steps": 200, "workers.evaluators": 1}
    trainer = fork_trainer(lab, OWN | settings)
    scored = {}
    all_have_played = lab.folder / "all have played"
    light = lab.start(sys.executable, "-c", LIGHT, lab.run, all_have_played)

    def wait_for_an_episode_of(task):
        trainer.wait_until(lambda: lab.metrics() and lab.latest("tasks")[task]["episodes"])

    # The three tasks begin one after another, so that none can use up the budget before the others have joined.
    wait_for_an_episode_of("game")
    with CollectorClient(lab.run, tasks=["other"]) as client:
        for number, episode in enumerate(client.episodes()):
            success = episode.act([0.0]) == 2
            episode.end([1.0], terminated=True, success=success)
            if number == 80:
                lab.worker("collect")
                wait_for_an_episode_of("pick")
                all_have_played.touch()
            if episode.scored:
                scored.setdefault(episode.version, []).append(success)
    trainer.finish()
    light.finish()
    rows = lab.evaluations()
    # A best version that no later version beats is played again, to show that the tasks have not changed.
    assert {row["version"]: {row["tasks"]["other"]["success"]} for row in rows} == {
        version: set(successes) for version, successes in scored.items()
    }
    assert all(len(successes) % 3 == 0 for successes in scored.values())
    assert rows[-1]["tasks"]["other"]["success"] == 1
    assert all(task["episodes"] > 0 for task in lab.latest("tasks").values())
    assert "your loop chose them on game, other" in lab.call("mtsac.inspect_checkpoint", lab.run).finish().output
    again = lab.call("collectors.evaluate", "--checkpoint", lab.run, "--trust-imports", "--json").json()
    assert (list(again["tasks"]), again["repeats_record"]) == (["pick"], True)


def test_through_a_kill_each_episode_counts_once_and_the_robot_keeps_a_trained_policy(lab):
    settings = OWN | {"train.total_steps": 100, "eval.episodes": 0, "train.save_every_seconds": 1000}
    settings |= {"train.updates_per_step": 4, "train.max_debt": 2, "sac.actor_learning_rate": 1e-2}
    settings |= {"sac.imitation": 100}  # otherwise the untrained critics may pull the policy anywhere
    trainer = fork_trainer(lab, settings)
    first_actions = []
    with CollectorClient(lab.run) as client:
        episodes = client.episodes(demonstrations=10)
        for _ in range(10):
            episode = next(episodes)
            episode.act(SEEN)
            episode.correct([3.5])
            episode.end(SEEN, terminated=True, success=True)
        trainer.wait_until(lambda: lab.latest("updates") == 40)
        late = next(episodes)
        late.act(SEEN)
        wait_until(lambda: client._link.dispatcher._policy.episode("arm")(SEEN) > 3)
        wait_until(lambda: count_kept(lab.run) == 10)
        trainer.send_signal(signal.SIGKILL)
        trainer.wait()
        for _ in range(3):
            play(next(episodes))
        assert len(kept(lab.run)) == 10
        trainer = fork_trainer(lab, settings)
        late.end(SEEN, success=False)
        for episode in episodes:
            first_actions.append((episode.version, episode._policy.episode("arm")(SEEN).item()))
            play(episode)
            wait_until(lambda: not outbox_of(client).waiting)
    assert "resuming from 0 steps" in trainer.finish().output
    assert next(action for version, action in first_actions if version >= 1000) > 2.8  # untrained, it is 2
    dataset = kept(lab.run)
    assert (len(dataset), dataset.total_steps) == (14 + len(first_actions), 23 + 4 * len(first_actions))
    assert (dataset[0].actions.tolist(), dataset[0].infos["corrected"].tolist()) == ([[3.5]], [False, True])
    assert lab.latest("replay") == lab.latest("env_steps") + 10
    assert not lab.evaluations()
    assert "is finished" in fork_trainer(lab, settings).finish().output
    settings = {"tasks": [toy("arm", "Unpaid", shape=[3], low=0.0, high=4.0)], "train.total_steps": 1}
    settings |= {"demonstrations": {"path": str(lab.run), "keys": {"observation": ["joints", "force"]}}}
    assert (
        stored_rows(train(lab.folder, settings | {"train.offline_updates": 0})[1].replay, 0)[:, 3].tolist().count(0.75)
        == 10
    )


def test_a_loop_can_send_only_its_own_kind_of_message_and_a_resent_episode_counts_once(lab):
    trainer = fork_trainer(lab, OWN | {"train.total_steps": 10**6, "eval.every_steps": 4})
    episode, handed = episode_of()
    play(episode)
    length = int.from_bytes(handed.content[-20:-12], "little")
    rows = handed.content[: -20 - length]
    good = handed.content[-20 - length : -20]
    good = msgspec.msgpack.decode(good, type=episode_file.Trailer)
    client = Client(lab.run, "loop")
    client.join()
    assert client.config.log.sinks == {}

    def send(trailer, rows=rows):
        content = rows + episode_file.encode_end(trailer, zlib.crc32(rows))
        return client.ask(ClientRequest((0,), piece=Piece(trailer.id, len(content), 0, content))).receipt

    def refusal(rows=rows, **changes):
        return send(replace(good, id=uuid.uuid4().hex, **changes), rows).refusal

    assert [send(good).is_stored for _ in range(2)] == [True, True]
    assert "no external task" in refusal(task="other")
    assert "not finite" in refusal(rewards=np.full(4, np.nan).tobytes())
    assert "not those that its task declares" in refusal(columns=(("joints", "int32", (2,)), good.columns[1]))
    assert "max_steps is 4" in refusal(rewards=np.zeros(5).tobytes())
    assert (
        "more than any of the run's tasks"
        in client.ask(ClientRequest((0,), piece=Piece("ab", 10**9, 0, b"x"))).receipt.refusal
    )
    assert isinstance(client.ask(Gradients(version=0, ticket=0, step_counts=(), gradient=None)), ClientReply)
    reply = wait_until(lambda: (reply := client.ask(ClientRequest((0,), wants_job=True))).job and reply)
    claim = EvalJobRef(client.start, reply.job.job, "another digest")
    with pytest.raises(mtsac.InputError, match="it scored version"):
        refusal(purpose="score", version=reply.snapshot.version, claim=claim)
    client.close()
    trainer.wait_until(lambda: lab.latest("bad_messages") == 7)
    assert (lab.latest("env_steps"), lab.evaluations()) == (4, [])
    with pytest.raises(mtsac.InputError, match="takes only CollectorClients"):
        Client(lab.run, "evaluate").join()


def hardware(lab, **kwargs):
    task = toy("arm", "Hardware", diary=str(lab.folder / "diary"), **kwargs) | {"instances": 1}
    return OWN | {"tasks": [task], "train.total_steps": 100, "eval.every_steps": 50}


def test_hardware_is_made_once_never_probed_and_never_left_in_mid_episode(lab):
    settings = hardware(lab, helped_every=1)
    diary = lab.folder / "diary"
    trainer = fork_trainer(lab, settings | {"train.total_steps": 10**6})
    trainer.wait_until(lambda: lab.evaluations() and diary.read_text().endswith(" ss"))
    trainer.send_signal(signal.SIGKILL)
    steps = diary.read_text().count("s")
    fork_trainer(lab, settings | {"train.total_steps": steps + 20}).finish()
    for life in diary.read_text().removesuffix(" C").split(" C"):
        assert set(life.removeprefix("M").split()) == {"sssss"}
    assert diary.read_text().count("M") == 2
    dataset = kept(lab.run)
    assert dataset.total_steps == diary.read_text().count("s")
    assert (dataset[0].actions[2].item(), dataset[0].infos["corrected"].tolist()) == (0.5, [0, 0, 0, 1, 0, 0])
    assert {(row["success"], row["tasks"]["arm"]["void"]) for row in lab.evaluations()} == {(0.0, 2)}
    assert json.loads((lab.run / "run.json").read_text())["finished"]
    assert read_checkpoint(lab.best).config.tasks[0].external.max_steps == 5


def test_hardware_that_fails_is_not_started_again(lab):
    output = fork_trainer(lab, hardware(lab, breaks_after=3)).finish(1).output
    assert "the arm is stuck" in output
    assert (lab.folder / "diary").read_text() == "M sssss sssss C"


def test_on_any_task_a_takeover_is_what_replay_holds_and_is_never_the_policys_success(lab):
    task = toy("a", "Hardware", diary=str(lab.folder / "diary"))
    lab.inline({"tasks": [task], "train.total_steps": 100, "workers.chunk_episodes": 1}).finish()
    with np.load(max(lab.run.glob("resume/state-*"))) as state:
        is_expert = state["replay.0.demonstration"]
        assert (np.flatnonzero(is_expert).tolist(), set(state["replay.0.steps"][is_expert, 0])) == (
            list(range(2, 100, 10)),
            {0.5},
        )
    assert lab.evaluations()[-1]["tasks"]["a"]["void"] > 0
