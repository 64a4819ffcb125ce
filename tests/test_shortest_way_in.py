"""`mtsac train --task` and `mtsac.learn`, which need no config."""

import sys
import threading

import gymnasium
import numpy as np
import pytest

import mtsac
import toys
from helpers import assert_earns_its_score
from mtsac.config.task_list import entry_for
from mtsac.store.checkpoint import read_checkpoint

QUICK = {"network.critic_hidden": [16], "sac.batch_size": 32, "train.updates_per_step": 0.02, "eval.episodes": 2}

SCRIPT = f"""
import gymnasium, mtsac, numpy as np

GOAL = 0.5

class Own(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        return np.zeros(1, "f"), {{}}

    def step(self, action):
        return np.zeros(1, "f"), -abs(float(action[0]) - GOAL), False, False, {{}}

settings = {QUICK} | {{"train.updates_per_step": 0.5}}
policy = mtsac.learn(lambda: gymnasium.wrappers.TimeLimit(Own(), 10), steps=2000, run_dir="run", settings=settings)
np.save("action.npy", policy.episode()(np.zeros(1)))
"""


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("Pendulum-v1", {"gym": "Pendulum-v1"}),
        ("Reacher-v4", {"gym": "Reacher-v4"}),
        ("toys:Target-v0", {"gym": "toys:Target-v0"}),
        ("dmc:walker-walk", {"dmc": "walker-walk"}),
        ("reach-v3", {"name": "reach-v3"}),
        ("mt10", {"name": "mt10"}),
    ],
)
def test_a_word_names_a_task_of_any_suite(name, entry):
    assert entry_for(name) == entry


def test_train_takes_tasks_and_minutes_and_resumes_without_them(lab):
    options = ["--inline", "--run-dir", lab.run, *(f"--set={key}={value}" for key, value in QUICK.items())]
    tasks = "--task", "Pendulum-v1", "--task", "toys:Target-v0"
    lab.call("mtsac.train", *tasks, "--minutes", 5, "--set", "train.total_steps=1000", *options).finish()
    config = read_checkpoint(lab.best).config
    assert (config.task_names, config.train.max_minutes) == (("Pendulum-v1", "toys:Target-v0"), 5)
    assert "is finished" in lab.call("mtsac.train", "--run-dir", lab.run).finish().output
    assert "not both" in lab.call("mtsac.train", *tasks, "--config", "smoke.yaml").finish(2).output
    assert "Use 'reach-v3'" in lab.call("mtsac.train", "--task", "reach-v2").finish(2).output


@pytest.mark.parametrize("name", ["cartpole-swingup_sparse", "cartpole/swingup_sparse", "cartpole_swingup_sparse"])
def test_dm_controls_own_spellings_are_accepted(name):
    pytest.importorskip("dm_control")
    env = mtsac.make_task(mtsac.load_config({"tasks": [{"name": "a", "dmc": name}]}), "a")
    env.reset(seed=0)
    assert env.step(np.zeros(1))[1] == 0  # only the sparse task pays exactly nothing while the pole hangs


@pytest.mark.parametrize("in_a_file", [True, False], ids=["script", "notebook"])
@pytest.mark.slow
def test_learn_takes_a_class_from_a_script_or_a_notebook_and_writes_an_ordinary_run(lab, in_a_file):
    (lab.folder / "script.py").write_text(SCRIPT)
    output = lab.start(sys.executable, *(["script.py"] if in_a_file else ["-c", SCRIPT])).finish().output
    assert np.load(lab.folder / "action.npy") == pytest.approx([0.5], abs=0.2)  # an untrained policy acts near 0
    assert "the policy is in run/best.safetensors" in output
    evaluate = "evaluate", "--checkpoint", "run", "--trust-imports", "--run-code"
    assert "repeats the recorded score exactly" in lab.python("mtsac", *evaluate).finish().output


@pytest.mark.slow
def test_a_scripts_class_keeps_its_replay_at_a_resume_until_it_is_edited(lab):
    def learn(script, steps):
        (lab.folder / "script.py").write_text(script.replace("steps=2000", f"steps={steps}"))
        return lab.start(sys.executable, "script.py").finish().output

    learn(SCRIPT, 300)
    assert "other code" not in learn(SCRIPT, 600)
    assert read_checkpoint(lab.folder / "run/final.safetensors").snapshot.env_steps >= 600
    assert "Replay starts afresh" in learn(SCRIPT.replace("-abs(", "-2 * abs("), 900)


@pytest.mark.libraries
def test_learn_takes_a_mapping_of_ids_and_functions(tmp_path):
    tasks = {"by id": "toys:Target-v0", "by class": toys.Wide, "by lambda": lambda: toys.Target(goal=-0.5)}
    policy = mtsac.learn(tasks, steps=600, run_dir=tmp_path, settings=QUICK)
    assert [policy.episode(name)(np.ones(2)).shape for name in tasks] == [(1,), (3,), (1,)]
    assert {path.name for path in (tmp_path / "code").iterdir()} == {"learned_tasks.py", "toys.py"}
    assert "learned_tasks" not in sys.modules


def test_learn_takes_an_id(tmp_path):
    policy = mtsac.learn("Pendulum-v1", steps=400, minutes=5, run_dir=tmp_path, settings=QUICK)
    assert policy.tasks == ("Pendulum-v1",)
    assert_earns_its_score(tmp_path / "best.safetensors")


def test_learn_says_what_it_cannot_take(tmp_path):
    lock = threading.Lock()
    for tasks, words in (
        (gymnasium.make("Pendulum-v1"), "and not a TimeLimit"),
        (lambda: lock, "cannot be sent to the workers"),
        ({"mine": "reach-v3"}, "keeps its own name"),
        ({}, "'tasks' is empty"),
    ):
        with pytest.raises(mtsac.InputError, match=words):
            mtsac.learn(tasks, run_dir=tmp_path)
    assert not list(tmp_path.iterdir())
