"""A user's program that uses the documented, stable surface of release 0.3.0. Never edit it.

It runs in an empty folder. If a change breaks it, that change needs an upgrade step in the changelog.
"""

import atexit
import csv
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import minari
import numpy as np
import onnxruntime
import torch

import mtsac
from collectors.client import CollectorClient, GradientClient

Path("method_of_mine.py").write_text("""
import json
import gymnasium, numpy as np, torch
import mtsac

class Hold(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (2,)), gymnasium.spaces.Box(0, 4, (1,))

    def __init__(self, goal):
        self.goal = goal

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 2).astype("f"), {}

    def step(self, action):
        miss = abs(float(action[0]) - self.goal)
        return self.np_random.uniform(-1, 1, 2).astype("f"), -miss, False, False, {"success": miss < 1, "miss": miss}

class Holds(mtsac.Suite):
    tasks, packages, official_episodes = ("a", "b"), ("gymnasium",), 3

    def make(self, name, gap=1.0):
        return gymnasium.wrappers.TimeLimit(Hold(gap * self.tasks.index(name)), 5)

    def expert(self, name):
        return lambda observation: np.float32([self.tasks.index(name)])

    @classmethod
    def defaults(cls, given):
        return {"sac.discount": 0.5 if given.get("sac.n_step") == 2 else 0.6}

class Losses(mtsac.Objective):
    def __init__(self, outputs):
        assert (self.tasks, self.features, self.actions, self.settings.critics) == (2, 2, 1, 3)
        self.critic_outputs, self.calls = outputs, torch.zeros(())

    def q_value(self, outputs):
        return outputs.mean(-1)

    def target(self, nets, batch):
        action, log_probability = nets.act(batch.next_features, batch.task)
        value = self.pool(nets.q(batch.next_features, action, batch.task, target=True))
        return batch.reward + batch.discount * (value - nets.temperature[batch.task] * log_probability)

    def critic_loss(self, nets, batch):
        self.calls = self.calls + 1
        self.log("calls", self.calls)
        outputs = nets.critics(batch.features, batch.action, batch.task)
        return (outputs - batch.target[:, None]).square().sum((0, 2))

    def actor_loss(self, nets, batch):
        mean, log_deviation = nets.policy(batch.features, batch.task)
        return super().actor_loss(nets, batch) + nets.progress * (mean * log_deviation).square().sum(-1)

class Rule(mtsac.GradientRule):
    needs_positive_losses = True

    def __init__(self, rate):
        self.rate, self.factors, self.direction = rate, torch.ones(self.tasks), torch.zeros(self.weights)

    def weigh(self, losses):
        return self.factors

    def combine(self, gradients, losses):
        self.direction = self.direction.lerp(gradients.mean(0), self.rate)
        return self.direction

    def review(self, before, after):
        self.log("gain", before - after)

class Net(torch.nn.Module):
    takes_settings, shared_with_critics = ("hidden", "layer_norm"), ("task_shift",)
    vectorisable = True

    def __init__(self, inputs, outputs, tasks, hidden, layer_norm, penalty):
        super().__init__()
        self.first, self.last = torch.nn.Linear(inputs, hidden[0]), torch.nn.Linear(hidden[0], outputs)
        self.task_shift, self.penalty = torch.nn.Parameter(torch.zeros(tasks, hidden[0])), penalty

    def prepare_for_tasks(self, task_names):
        open("prepared", "w").write(" ".join(task_names))

    def forward(self, features, task):
        units = (self.first(features) + self.task_shift[task]).relu()
        mtsac.log("units", units)
        return self.last(units), self.penalty * units.square().mean(-1)

    def admit_tasks(self, losses):
        return losses < 1e9

    def revise_shared(self, shared, admitted):
        return {"task_shift": shared["task_shift"].clamp(-1, 1)}

class Notes(mtsac.Sink):
    def __init__(self, name):
        self.name, self.notes = name, {}

    def open(self, config, folder, resumed_at):
        self.path, self.notes["opened"] = folder / self.name, [config.seed, resumed_at]

    def write(self, step, values):
        self.notes |= values

    def finish(self, scores):
        self.notes |= scores

    def close(self):
        self.path.write_text(json.dumps(self.notes))

class Curious(mtsac.SAC):
    defaults = {"sac.actor_every": 3}

    def __init__(self, reset_after):
        self.reset_after = reset_after

    def networks(self):
        return super().networks() | {"model": mtsac.Trained(rate=1e-3, build=Predictor)}

    def model_loss(self, nets, batch):
        error = (nets.call("model", batch.features) - batch.next_features).square().sum(-1)
        mtsac.log("surprise", error)
        return error

    def round(self, nets, rows):
        for batch in nets.with_target(self.objective.target, rows).split(self.settings.actor_every):
            nets.step("critics", self.objective.critic_loss, batch)
        nets.follow("critics")
        nets.step("model", self.model_loss, batch)
        nets.step("actor", self.objective.actor_loss, batch)
        nets.step("temperature", self.temperature_loss, batch)

    def between_rounds(self, nets, updates):
        if updates == self.reset_after:
            nets.reset("critics", keep=0.5)
            open("reset", "w").write(str(len(nets.weights("actor"))))

class Predictor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def forward(self, inputs, task):
        return self.layer(inputs)

class Cloning(mtsac.Agent):
    head = "deterministic"

    def networks(self):
        return {"actor": mtsac.Trained(rate=1e-3)}

    def round(self, nets, rows):
        nets.step("actor", lambda nets, batch: (nets.act(batch.features)[0] - batch.action).square().sum(-1), rows)

class Delayed(mtsac.TD3):
    defaults = {"sac.actor_every": 4}

class Signs(mtsac.Optimizer):
    def init(self, params):
        return {"momentum": torch.zeros_like(params)}

    def step(self, params, grads, state, rate):
        momentum = grads.lerp(state["momentum"], 0.9)
        return params - rate * momentum.sign(), {"momentum": momentum}

class Recent(mtsac.Sampler):
    def __init__(self):
        self.losses = torch.zeros(self.tasks, self.capacity)

    def draw(self, task, uniform, size):
        return (uniform.sqrt() * (size - 1)).long(), torch.ones_like(uniform)

    def add(self, task, index, solved):
        self.losses[task, index] = 0

    def update(self, task, index, losses):
        self.losses[task, index] = losses

class Filmed(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        camera = gymnasium.spaces.Box(0, 255, (32, 32, 3), np.uint8)
        self.observation_space = gymnasium.spaces.Dict({"camera": camera, "state": env.observation_space})

    def observation(self, state):
        return {"camera": np.full((32, 32, 3), 100 + 100 * state[0], np.uint8), "state": state}

class Pooled(torch.nn.Module):
    def __init__(self, inputs, outputs, tasks, parts):
        super().__init__()
        assert parts == {"camera": (3, 32, 32)}
        self.convolution = torch.nn.Conv2d(3, outputs, 8, 8)

    def forward(self, parts, task):
        return self.convolution(parts["camera"]).relu().mean((2, 3))
""")

LIMIT = {"class": "gymnasium.wrappers:TimeLimit", "kwargs": {"max_episode_steps": 4}}
SMALL = {
    "network.hidden": [8], "network.critic_hidden": [8], "sac.batch_size": 16, "sac.replay_size": 500,
    "train.total_steps": 200, "train.warmup_steps": 100, "train.updates_per_step": 0.1, "train.compile": False,
    "eval.every_steps": 100, "eval.episodes": 2, "log.tensorboard": False,
}  # fmt: skip
SETTINGS = SMALL | {
    "tasks": [{
        "suite": "method_of_mine:Holds", "kwargs": {"gap": 2}, "wrappers": [LIMIT], "return_range": [-16, 0],
        "success_at": "last",
    }],
    "seed": 1,
    "network.family": "method_of_mine:Net", "network.kwargs": {"penalty": 0.1},
    "network.critic_family": "method_of_mine:Net", "network.critic_kwargs": {"penalty": 0.2},
    "train.stop_at": None, "train.spare_updates_per_step": 0, "train.pushed_share": 0.2, "train.noise_hold": 2,
    "train.init_critics": False, "train.init_tasks": {}, "train.actor_freeze_updates": None,
    "sac.n_step": 2, "sac.normalize_returns": True, "sac.success_weight": 5,
    "sac.hindsight": 0, "sac.critics": 3, "sac.objective": "method_of_mine:Losses",
    "sac.objective_kwargs": {"outputs": 2}, "sac.gradient_rule": "method_of_mine:Rule",
    "sac.gradient_rule_kwargs": {"rate": 0.5}, "sac.gradient_rule_for": "critics",
    "eval.score_all": True,
    "log.label": "Mine", "log.sinks": {"method_of_mine:Notes": {"name": "notes.json"}}, "log.info": ["miss"],
}  # fmt: skip
METHODS = {
    "separate": {"network.family": "separate"},
    "paco": {"network.family": "paco", "network.kwargs": {"sets": 2, "loss_limit": 100}},
    "moore": {"network.family": "moore", "network.kwargs": {"experts": 2}},
    "care": {"network.family": "care", "network.kwargs": {"encoders": 2, "width": 2, "contexts": "contexts.json"}},
    "film": {"network.family": "film", "network.kwargs": {"encoder": [4]}},
    "pcgrad": {"sac.gradient_rule": "pcgrad"},
    "cagrad": {"sac.gradient_rule": "cagrad", "sac.gradient_rule_kwargs": {"c": 0.5}},
    "famo": {"sac.gradient_rule": "famo", "sac.gradient_rule_kwargs": {"learning_rate": 0.01, "decay": 0.001}},
}


def command(*arguments):
    process = subprocess.run([sys.executable, "-m", "mtsac", *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    assert process.returncode == 0, (arguments, process.returncode, process.stdout)
    return process.stdout


def start(module, *arguments):
    return subprocess.Popen([sys.executable, "-m", module, *map(str, arguments)])


def start_trainer(run_dir, settings):
    Path(f"{run_dir}.json").write_text(json.dumps(settings))
    trainer = start("mtsac.train", "--config", f"{run_dir}.json", "--run-dir", run_dir)
    atexit.register(trainer.kill)
    return trainer


def last_row(path):
    return json.loads(Path(path).read_text().splitlines()[-1])


def sheet(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


# Configs
assert all(mtsac.load_config(f"{name}.yaml").tasks for name in ("dmc10", "fetch", "locomotion", "mt10_standard"))
assert mtsac.load_config({"tasks": "MT10", "metaworld.protocol": "standard"}).policy.action_repeat == 1
assert len(mtsac.load_config({"tasks": "DMC10"}).tasks) == 10
assert mtsac.load_config({"tasks": [{"dmc": "walker-walk"}]}).tasks[0].name == "walker-walk"

# Own suites, objectives, gradient rules, networks and sinks
config, seen = mtsac.load_config(SETTINGS), []
assert config.sac.discount == 0.5
result = mtsac.run(config, "first", inline=True, on_score=seen.append)
assert result.best in seen and result.official.tasks["b"].episodes == result.unseen.tasks["b"].episodes == 3
assert Path("prepared").read_text() == "a b"
row, notes = last_row("first/metrics.jsonl"), json.loads(Path("first/notes.json").read_text())
assert {"calls", "critic_gain", "actor_units", "critic_auxiliary_loss", "dropped_steps"} <= row.keys()
assert {"void", "cut", "stuck_seconds", "critic_loss", "q", "entropy"} <= row["tasks"]["a"].keys()
assert row["tasks"]["a"]["info"]["miss"] > 0
assert notes["opened"] == [1, 0] and {"train/q", "eval/success", "last/official/success"} <= notes.keys()

transfer = {"train.init_from": "first", "train.init_critics": True, "train.init_tasks": {"a": "b"}}
endless = mtsac.load_config(SETTINGS | transfer | {"train.total_steps": 10**9, "train.actor_freeze_updates": 2})
assert mtsac.run(endless, "second", inline=True, on_score=lambda score: True).final_file.exists()

# The built-in methods
Path("contexts.json").write_text(json.dumps({"a": [1, 0, 2], "b": [0, 1, 2]}))
plain = SMALL | {"tasks": [{"suite": "method_of_mine:Holds"}]}
for name, method in METHODS.items():
    mtsac.run(mtsac.load_config(plain | method), name, inline=True)
    assert last_row(f"{name}/metrics.jsonl")["updates"] > 0
assert "tasks_reset" in last_row("paco/metrics.jsonl")
assert "critic_largest_task_weight" in last_row("famo/metrics.jsonl")
assert {"actor_conflicts", "critic_conflicts"} <= last_row("pcgrad/metrics.jsonl").keys()

# Own algorithms, optimisers and samplers
ALGORITHMS = {
    "curious": {
        "algorithm": "method_of_mine:Curious", "algorithm_kwargs": {"reset_after": 3},
        "sac.optimizer": "method_of_mine:Signs", "sac.sampler": "method_of_mine:Recent",
    },
    "cloning": {"algorithm": "method_of_mine:Cloning"},
    "delayed": {"algorithm": "method_of_mine:Delayed", "sac.objective_kwargs": {"noise": 0.1, "noise_limit": 0.3}},
    "td3": {
        "algorithm": "td3", "sac.optimizer": "adamw", "sac.optimizer_kwargs": {"weight_decay": 0.01},
        "sac.sampler": "prioritized", "sac.sampler_kwargs": {"alpha": 0.6, "beta": 0.5},
    },
    "discrete": {"tasks": [{"gym": "CartPole-v1"}]},
    "categorical": {"sac.objective": "categorical"},
}  # fmt: skip
for name, algorithm in ALGORITHMS.items():
    mtsac.run(mtsac.load_config(plain | algorithm), name, inline=True)
    assert last_row(f"{name}/metrics.jsonl")["updates"] > 0
assert "surprise" in last_row("curious/metrics.jsonl")
assert int(Path("reset").read_text()) > 0

# Tasks: a batch, a sequence with a held-out task, and a copy of a task for the user's own loop
batch = {"name": "swing", "vector": "gymnasium:make_vec", "kwargs": {"id": "Pendulum-v1", "num_envs": 2}}
assert mtsac.run(mtsac.load_config(SMALL | {"tasks": [batch]}), "batch", inline=True).best.tasks["swing"].episodes == 2
swing = {"gym": "Pendulum-v1", "wrappers": [LIMIT]}
sequence = [
    swing | {"name": "early", "collect": [0, 100]},
    swing | {"name": "late", "collect": [100, None]},
    swing | {"name": "never", "collect": False, "as": "late"},
]
mtsac.run(mtsac.load_config(SMALL | {"tasks": sequence}), "sequence", inline=True)
assert last_row("sequence/evaluations.jsonl")["held_out"]["never"]["head"] == "late"
env = mtsac.make_task(config, "b")
assert env.action_space.contains(mtsac.load_policy("first", trust_imports=True).episode("b")(env.reset(seed=0)[0]))

# Demonstrations, from a suite's expert and from a file
np.savez("episode.npz", observations=np.eye(4, 2), actions=np.ones((3, 1)), rewards=[-1.0, -0.5, -0.25], success=True)
demonstrations = {"demonstrations": [{"scripted": 1}, {"path": "episode.npz", "task": "b"}], "train.offline_updates": 2}
mtsac.run(mtsac.load_config(plain | demonstrations), "helped", inline=True)
assert len(json.loads(command("inspect", "helped", "--json"))["given"]) == 2
assert "actions" in command("inspect", "episode.npz")

# A student that sees only a camera, with a teacher that saw the state
student = {
    "tasks": [{"suite": "method_of_mine:Holds", "wrappers": [{"class": "method_of_mine:Filmed"}]}],
    "policy.sees": ["camera"], "network.encoder": "method_of_mine:Pooled", "train.teacher": "famo",
    "train.total_steps": 200, "train.compile": False, "sac.batch_size": 16, "eval.episodes": 1,
    "train.updates_per_step": 0.1, "log.tensorboard": False,
}  # fmt: skip
assert mtsac.load_config(student).algorithm == "imitation"
mtsac.run(mtsac.load_config(student), "student", inline=True)
policy, frame = mtsac.load_policy("student", trust_imports=True), {"camera": np.zeros((32, 32, 3), np.uint8)}
assert policy.episode("a")(frame).shape == (1,) and policy.images("a", frame)["camera"].shape == (32, 32, 3)

# The user's own loop, around a robot
arm = {"observation": {"shape": [2]}, "action": {"shape": [1], "low": -1, "high": 1}, "max_steps": 5}
robot = {"tasks": [{"name": "arm", "external": arm}], "train.total_steps": 30, "train.compile": False}
trainer, versions = start_trainer("robot", robot | {"eval.episodes": 1, "log.tensorboard": False}), []
with CollectorClient("robot") as client:
    for episode in client.episodes(demonstrations=1):
        assert episode.task == "arm"
        versions.append(episode.version)
        for step in range(5):
            assert abs(episode.act(np.float32([step, 1]))[0]) <= 1
            if episode.version is None:
                episode.correct(np.float32([0.5]))
            episode.reward(0.1)
        episode.end(np.float32([5, 1]), terminated=False, success=not episode.scored)
assert trainer.wait() == 0 and versions[0] is None and versions[-1] is not None
reuse = {"tasks": [{"name": "arm", "external": arm}], "demonstrations": ["robot"]}
assert mtsac.load_config(reuse).demonstrations and Path("robot/episodes/arm").is_dir()

# The user's own A3C loop
a3c = {"tasks": [{"gym": "CartPole-v1"}], "algorithm": "a3c", "train.total_steps": 20, "eval.episodes": 1}
trainer = start_trainer("a3c", a3c | {"workers.collectors": 0, "log.tensorboard": False})
env = gymnasium.make("CartPole-v1")
with GradientClient("a3c", sync="manual") as client:
    while client.pull() is not None:
        logits = client.policy.model(torch.tensor(env.reset()[0])[None], torch.tensor([0]))
        logits.log_softmax(-1)[0, 0].backward()
        client.push(steps=5)
assert trainer.wait() == 0 and last_row("a3c/metrics.jsonl")["updates"] > 0

# A collector that is started by hand, a clean stop, and the errors
trainer = start_trainer("stopped", plain | {"workers.collectors": 0, "train.total_steps": 10**9})
collector = start("collectors.collect", "--connect", "stopped", "--trust-imports")
atexit.register(collector.kill)
while not Path("stopped/best.safetensors").exists():
    assert trainer.poll() is None and collector.poll() is None
    time.sleep(0.1)
trainer.terminate()
assert trainer.wait() == 128 + signal.SIGTERM
assert start("mtsac.train", "--config", "no-such-config.yaml").wait() == 2
assert all(issubclass(error, mtsac.MtsacError) for error in (mtsac.InputError, mtsac.RunError, mtsac.Interrupted))
try:
    mtsac.load_config({"tasks": "MT10", "train.totl_steps": 1})
    raise AssertionError("an unknown key was accepted")
except mtsac.InputError as error:
    assert "train.total_steps" in str(error)

# Using a policy
policy = mtsac.load_policy("first", trust_imports=True)
observations = np.array([[0.5, -0.5], [0.1, 0.2]], "f")
actions = policy.batch(["a", "b"])(observations, [True, True])
assert np.allclose(actions[1], policy.episode("b")(observations[1]), atol=1e-4)
assert not np.allclose(actions, policy.batch(["a", "b"], stochastic=True, seed=0)(observations))

trusted = ["--checkpoint", "first", "--trust-imports"]
assert json.loads(command("evaluate", *trusted, "--json", "--strict", "--task", "b"))["tasks"].keys() == {"b"}
command("record", *trusted, "--episodes", 2, "--noise", 0.1, "--seed", 3, "--task", "a", "--out", "data")
os.environ["MINARI_DATASETS_PATH"] = "data"
(dataset,) = minari.list_local_datasets()
assert minari.load_dataset(dataset).storage.metadata["policy_digest"] == policy.digest

command("export", "paco", "paco.onnx")
session = onnxruntime.InferenceSession(Path("paco.onnx").read_bytes())
facts = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
assert facts.keys() >= {"observation_shapes", "observation_structures", "action_shapes", "action_repeat", "version"}
assert (facts["tasks"], facts["digest"]) == (["a", "b"], json.loads(command("inspect", "paco", "--json"))["digest"])
(exported,) = session.run(["action"], {"observation": observations, "task": np.array([0, 1])})
assert np.allclose(exported, mtsac.load_policy("paco", trust_imports=True).batch(["a", "b"])(observations), atol=1e-3)

# Commands
assert command("--version").split() == ["mtsac", mtsac.__version__]
command("train", "--run-dir", "paco", "--inline", "--set", "train.total_steps=300")
assert last_row("paco/metrics.jsonl")["env_steps"] == 300

Path("plain.json").write_text(json.dumps(plain))
Path("variants.yaml").write_text("Wide: {network.hidden: [16]}")
grid = ["--variants", "variants.yaml", "--vary", "sac.n_step=1,2", "--seeds", 4, "--set", "eval.episodes=1"]
place = ["--on", "local", "--cpus-per-run", 1, "--parallel", 2]
command("sweep", "--config", "plain.json", *grid, *place, "--out", "grid")
assert len({row["group"] for row in sheet("grid/report/summary.csv")}) == 2
command("report", "first", "famo", "--label", "famo=Theirs", "--at-steps", 100, "--out", "report")
assert {row["group"] for row in sheet("report/summary.csv")} == {"Mine", "Theirs"}
print("the whole surface works")
