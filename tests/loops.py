"""Settings and steps that the tests of clients share. A client is a user's own loop around an external task."""

import json
import shutil
import signal

import minari

from collectors.client import CollectorClient
from forking import fork_trainer
from helpers import wait_until

SPACES = {"observation": {"joints": {"shape": [2]}, "force": {"shape": [], "dtype": "uint8"}}, "max_steps": 4}
SPACES |= {"action": {"shape": [1], "low": 0, "high": 4}}
ARM = {"name": "arm", "external": SPACES}
SEEN = {"force": 3, "joints": [0.5, 1]}  # an observation of the arm
# A run whose only task is the arm.
OWN = {"tasks": [ARM], "workers.collectors": 0, "workers.evaluators": 0, "train.warmup_steps": 0}
OWN |= {"train.updates_per_step": 0.5, "train.spare_updates_per_step": 0, "train.compile": False}
UNSCORED = OWN | {"train.total_steps": 10**6, "eval.episodes": 0}
# A trainer's preamble, after which its saved state shows the rows of external tasks too.
SAVE_ALL_ROWS = """
from mtsac.agents.off_policy import OffPolicy
OffPolicy._replay_state = lambda learner: learner.replay.state()
"""


def play(episode, success=lambda actions: True, seen=SEEN, **ending):
    """Play an episode of four steps, and return its actions."""
    actions = [episode.act(seen) for _ in range(4)]
    episode.end(seen, success=success(actions), **ending)
    return actions


def data_folder(run, name="arm"):
    return run / "episodes" / name / "mtsac-v0" / "data"


def kept(run, name="arm"):
    """Open the episodes that a run has stored for a task."""
    return minari.MinariDataset(data_folder(run, name))


def count_kept(run):
    return sum(json.loads(file.read_text())["total_episodes"] for file in run.glob("episodes/*/*/data/metadata.json"))


def outbox_of(client):
    return client._link.dispatcher.outbox


def started(lab, settings=UNSCORED, run=None, **options):
    """Start a trainer, and return it once it serves clients."""
    trainer = fork_trainer(lab, settings, run=run, **options)
    trainer.wait_for("updates run eagerly")
    return trainer


def stop(trainer):
    """Stop a trainer as Ctrl-C does."""
    trainer.send_signal(signal.SIGINT)
    trainer.finish(130)


def deliver(run):
    """Join a run, and send the episodes that wait for it in the outbox."""
    with CollectorClient(run) as client:
        next(client.episodes(demonstrations=1)).discard()
        wait_until(lambda: not outbox_of(client).waiting)


def run_with_waiting_episodes(lab, backup=None):
    """Leave a stopped run that has stored one episode, while three more wait in the outbox. Return their files.

    If `backup` is given, the stopped run is copied to that folder.
    """
    trainer = started(lab)
    client = CollectorClient(lab.run)
    play(next(client.episodes()))
    wait_until(lambda: count_kept(lab.run) == 1 and not outbox_of(client).waiting)
    stop(trainer)
    if backup:
        shutil.copytree(lab.run, backup)
    for _ in range(3):
        play(next(client.episodes()))
    client.close(longest_wait=0)
    return sorted(outbox_of(client).folder.iterdir())
