"""A robot's replay is rebuilt from its stored episodes, and an edit that changes its rewards is found out."""

import shutil
import uuid

import numpy as np
import pytest
from msgspec.structs import replace

from forking import fork_trainer
from helpers import learner_of, stored_rows, toy_config, write_toy_checkpoint
from loops import OWN, SPACES
from mtsac.datasets.journal import Journal
from mtsac.records.experience import Recording, Trajectories, Trajectory
from mtsac.replay.episodes import trajectories_of
from mtsac.replay.rows import REWARD_UNKNOWN
from mtsac.service.parent import TeacherCheckpoint
from mtsac.service.reward_change import Sample, describe_change
from mtsac.service.stored_episodes import StoredEpisodes
from mtsac.service.training import Training
from mtsac.store.resume import ResumeStates, VersionNumbers
from mtsac.store.run_folder import RunFolder

ARM = {"name": "arm", "external": SPACES | {"observation": {"shape": [2]}, "max_steps": 10}}
ROBOT = OWN | {"tasks": [ARM], "sac.n_step": 3, "sac.normalize_returns": True}
rng = np.random.default_rng(0)


def recording(version=0, pays=1.0, corrected=(), **changes):
    """Return an episode of ten steps, whose reward is best for an action of 3."""
    actions = rng.uniform(0, 4, (10, 1))
    episode = Recording(
        id=uuid.uuid4().hex,
        task="arm",
        purpose="training",
        version=version,
        observations={"": rng.normal(size=(11, 2)).astype(np.float32)},
        actions=actions,
        rewards=-pays * np.abs(actions[:, 0] - 3),
        corrected=np.isin(range(10), corrected),
        terminated=False,
        success=False,
    )
    return replace(episode, **changes)


class Start:
    """One start of a trainer, without its workers. It resumes from the state that an earlier start has saved."""

    def __init__(self, run, settings=ROBOT, demonstrations=(), changed=()):
        self.folder = RunFolder(run)
        self.folder.resume.mkdir(parents=True, exist_ok=True)
        learner = learner_of(settings)
        config, spec = learner._config, learner._spec
        self.replay = learner.replay
        if config.train.teacher:
            TeacherCheckpoint(config, spec, self.folder, trusted=False).hand_to(learner)
        self.training = training = Training(config, spec, learner, VersionNumbers(self.folder), lambda: 0.0, {})
        ResumeStates(self.folder.resume).restore(lambda *state: training.restore(*state, changed), config)
        if demonstrations:
            pieces = [next(trajectories_of(shown.episode, spec, config.sac.discount))[1] for shown in demonstrations]
            training.demonstrate([(piece, None) for piece in pieces])
        training.begin()
        self.journal = Journal(self.folder, config)
        self.stored = StoredEpisodes(self.journal, training, str(run))
        self.stored.catch_up()

    def play(self, count=1, **options):
        for _ in range(count):
            self.receive(recording(**{"version": self.training.latest.version} | options))
        return self

    def receive(self, episode):
        self.journal.add(episode)
        self.stored.absorb(episode)

    def save(self):
        ResumeStates(self.folder.resume).save(self.training.state(), self.training.arrays())
        return self

    @property
    def rows(self):
        """The rows in replay, sorted: features, action, any label, reward, discount and next features."""
        return sorted(stored_rows(self.replay, 0).tolist())

    @property
    def counts(self):
        """All that a rebuilt row must not count towards a second time."""
        arrays = self.replay.statistics.state() | self.replay.rewards.state()
        return self.training.state(), {name: array.tolist() for name, array in arrays.items()}


@pytest.mark.parametrize("replay_size", [5000, 64])
def test_a_resume_has_the_same_rows_and_counts_although_only_demonstrations_were_saved(lab, replay_size):
    settings = ROBOT | {"sac.replay_size": replay_size}
    first = Start(lab.run, settings, demonstrations=[recording(corrected=range(10))])
    first.play(corrected=[4, 5]).play(8).save()
    assert len(first.training.arrays()["replay.0.steps"]) == 10
    first.play(2)  # these come after the last save
    second = Start(lab.run, settings)
    assert (second.rows, second.counts) == (first.rows, first.counts)
    assert (len(second.rows), second.training.pacing.steps) == (min(120, replay_size), 110)
    assert second.training.can_learn


def test_demonstrations_with_stacks_of_frames_are_saved_without_the_robots_frames(lab):
    stacked = ARM["external"] | {"observation": {"shape": [16, 16, 9], "dtype": "uint8"}}
    settings = ROBOT | {"tasks": [{"name": "arm", "external": stacked}], "sac.replay_size": 100}

    def filmed(**options):
        return recording(observations={"": rng.integers(0, 255, (11, 16, 16, 9), np.uint8)}, **options)

    first = Start(lab.run, settings, demonstrations=[filmed(corrected=range(10))])
    size = sum(array.nbytes for array in first.training.arrays().values())
    first.receive(filmed())
    assert sum(array.nbytes for array in first.save().training.arrays().values()) == size
    before, after = first.replay.rings[0].state(), Start(lab.run, settings).replay.rings[0].state()
    assert [name for name in before if not np.array_equal(before[name], after[name])] == []


def test_episodes_that_an_offline_run_held_out_outlast_later_resumes(lab):
    offline = ROBOT | {"train.total_steps": 0, "train.offline_updates": 10, "demonstrations": ["unread"]}
    first = Start(lab.run, offline, demonstrations=[recording(corrected=range(10)) for _ in range(5)]).save()
    Start(lab.run).play().save()
    assert (len(first.rows), len(Start(lab.run).rows)) == (40, 60)


def test_rebuilt_rows_get_the_teachers_labels(lab):
    settings = ROBOT | {"train.teacher": str(write_toy_checkpoint(lab.folder / "old.safetensors", toy_config(ROBOT)))}
    first = Start(lab.run, settings).play(corrected=[1]).save()
    assert sum(action != label for _, _, action, label, *_ in first.rows) == 9
    assert Start(lab.run, settings).rows == first.rows


def test_a_run_that_has_lost_its_episodes_says_so(lab, caplog):
    Start(lab.run).play(2).save()
    shutil.rmtree(lab.run / "episodes")
    assert (Start(lab.run).rows, "has lost its stored episodes" in caplog.text) == ([], True)


def test_after_a_harmless_edit_all_episodes_keep_their_rewards(lab, caplog):
    first = Start(lab.run).play(10).save()
    edited = Start(lab.run, changed=[0])
    assert (edited.rows, edited.counts[1]) == (first.rows, first.counts[1])
    assert (len(edited.play(25).rows), "has changed its rewards" in caplog.text) == (350, False)


def test_after_an_edit_of_the_reward_earlier_episodes_are_only_imitated_in_every_later_start(lab, caplog):
    first = Start(lab.run).play(9, pays=1000).play(pays=1000, corrected=[2, 3]).save()
    Start(lab.run, changed=[0]).play().save()  # one episode is too few to tell
    edited = Start(lab.run).play(5)
    assert "has changed its rewards" in caplog.text
    assert "map: " in caplog.text
    edited.play(version=first.training.latest.version, pays=1000, corrected=[7])  # it has waited in the outbox
    for start in (edited.save(), Start(lab.run)):
        rewards, discounts = np.array(start.rows)[:, 3:5].T
        assert (len(rewards), (discounts == REWARD_UNKNOWN).sum(), np.abs(rewards).max() < 10) == (63, 3, True)
        assert start.replay.rewards.factors()[0] > 100 * first.replay.rewards.factors()[0]
        assert start.training.pacing.steps == 160


def reach(seed, skill, reward, hidden=False):
    """Return the sample of an episode in which a point moves to a goal. `hidden` leaves the goal unobserved."""
    rng = np.random.default_rng(seed)
    position, goal, drift = rng.uniform(-1, 1, (3, 2))
    positions, actions = [position], []
    for _ in range(30):
        aim = np.clip(5 * (goal - positions[-1]), -1, 1)
        actions.append(np.clip(skill * aim + (1 - skill) * (drift + rng.normal(size=2)) / 2, -1, 1))
        positions.append(positions[-1] + 0.1 * actions[-1])
    distances = np.linalg.norm(goal - positions, axis=1)[1:]
    features = np.column_stack([positions, rng.normal(size=(31, 2)) if hidden else goal - positions])
    piece = Trajectory(0, features, np.array(actions), reward(distances), False)
    return Sample.of_trajectory(0, Trajectories.join([piece]), distances[-1] < 0.2)


def episodes_until_a_change_is_found(seed, skills, old_reward, new_reward, hidden=False):
    before = [reach((seed, 0, number), skills[0], old_reward, hidden) for number in range(20)]
    after = [reach((seed, 1, number), skills[1], new_reward, hidden) for number in range(20)]
    return next((count for count in (3, 5, 7, 10, 20) if describe_change(before, after[:count])), None)


REWARDS = {"dense": lambda distances: -distances, "sparse": lambda distances: 1.0 * (distances < 0.2)}


@pytest.mark.parametrize("kind", REWARDS)
@pytest.mark.parametrize("skills", [(0.0, 1.0), (1.0, 0.1), (0.3, 0.6), (0.5, 0.5)])
def test_a_policy_that_gets_better_or_worse_is_no_change_of_the_reward(kind, skills):
    for seed, hidden in enumerate((False, False, True)):
        assert episodes_until_a_change_is_found(seed, skills, REWARDS[kind], REWARDS[kind], hidden) is None


@pytest.mark.parametrize("kind", REWARDS)
@pytest.mark.parametrize(("factor", "offset"), [(0.001, 0), (1000, 0), (-1, 0), (1, 5)])
def test_a_reward_that_is_scaled_or_shifted_is_a_change(kind, factor, offset):
    old = REWARDS[kind]
    assert episodes_until_a_change_is_found(0, (0.5, 0.5), old, lambda distances: factor * old(distances) + offset)


HARDWARE = """
import gymnasium, toys
class Arm(toys.Target):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, {pays} * reward, *rest
gymnasium.register("Arm-v0", Arm, max_episode_steps=10)
PORT = {port}
"""


def test_hardware_keeps_its_episodes_through_an_edit_until_its_rewards_change(lab):
    def train(steps, **code):
        (lab.folder / "arm.py").write_text(HARDWARE.format(**code))
        settings = OWN | {"tasks": [{"name": "arm", "gym": "arm:Arm-v0", "instances": 1}], "eval.episodes": 0}
        return fork_trainer(lab, settings | {"train.total_steps": steps}).finish().output

    train(80, pays=1000, port=1)
    output = train(160, pays=1000, port=22)
    assert ("episodes of 'arm' stay in replay" in output, "warning" in output) == (True, False)
    assert lab.latest("replay") >= 160
    assert "has changed its rewards" in train(260, pays=1, port=22)
    assert lab.latest("replay") <= 110
