"""Plug-ins as users write them. Some keep the rules, and some break a rule on purpose."""

import collections
import json
import random
from typing import ClassVar

import gymnasium
import numpy as np
import torch
from torch import nn

import mtsac
from mtsac.networks.separate import Separate
from toys import Target


class Targets(mtsac.Suite):
    """A suite of two tasks, which declares a default setting."""

    tasks = ("down", "up")
    packages = ("numpy",)
    official_episodes = 7

    def make(self, name, size=0.5):
        return Target(goal=size if name == "up" else -size, flag="success")

    @classmethod
    def defaults(cls, given):
        return {"sac.tau": 0.1 * len(given["tasks"])}


class Cautious(mtsac.Objective):
    """Penalises large actions, and logs their size."""

    def actor_loss(self, nets, batch):
        loss = super().actor_loss(nets, batch)
        action, _ = nets.act(batch.features, batch.task)
        self.log("action_size", action.abs().mean())
        return loss + 100 * action.square().sum(-1)


class Doubled(mtsac.Objective):
    """Also calls the critics on rows that are not the batch's."""

    def critic_loss(self, nets, batch):
        twice = (torch.cat([column, column]) for column in (batch.next_features, batch.action, batch.task))
        return super().critic_loss(nets, batch) + nets.q(*twice).view(4, -1).square().sum(0)


class WholeRound(mtsac.Objective):
    """Also calls the critics on all the rows of the round."""

    rows: ClassVar = []  # a class attribute, so that it does not count as state

    def target(self, nets, batch):
        self.rows[:] = batch.features, batch.action, batch.task
        return super().target(nets, batch)

    def critic_loss(self, nets, batch):
        return super().critic_loss(nets, batch) + nets.q(*self.rows).view(-1, len(batch.task)).square().sum(0)


class Restless(mtsac.Objective):
    """Keeps state in a buffer and in a plain tensor, and draws random numbers in several ways."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))
        self.mean_loss = torch.zeros(())

    def critic_loss(self, nets, batch):
        features = batch.features + 0.1 * torch.randn_like(batch.features)
        loss = super().critic_loss(nets, batch._replace(features=features))
        self.calls += 1
        self.mean_loss = 0.9 * self.mean_loss + 0.1 * loss.mean()
        self.log("calls", self.calls)
        return loss * torch.rand(len(loss))[torch.randperm(len(loss))] / (1 + self.mean_loss.detach())


class Anchored(mtsac.Objective):
    """Calls the policy on a fixed raw observation, and logs a plain number."""

    def actor_loss(self, nets, batch):
        self.log("anchors", 1.0)
        anchor = nets.features(torch.tensor([0.5, 1.5]).expand(len(batch.task), 2), batch.task)
        return super().actor_loss(nets, batch) + nets.policy(anchor)[0].square().sum(1)


class Distributional(mtsac.Objective):
    """Quantile critics, whose target is a row of numbers."""

    critic_outputs = 3

    def q_value(self, outputs):
        return outputs.mean(-1)

    def target(self, nets, batch):
        action, _ = nets.act(batch.next_features, batch.task)
        ahead = nets.critics(batch.next_features, action, batch.task, target=True).mean(0)
        return batch.reward[:, None] + batch.discount[:, None] * ahead

    def critic_loss(self, nets, batch):
        error = batch.target[:, None] - nets.critics(batch.features, batch.action, batch.task)[..., None]
        levels = torch.tensor([1 / 6, 1 / 2, 5 / 6])[:, None]
        return torch.maximum(levels * error, (levels - 1) * error).mean((0, 2, 3))


class Branching(mtsac.Objective):
    """Reads a tensor's value into Python, which prevents compiling."""

    def __init__(self, how):
        self.how = how

    def actor_loss(self, nets, batch):
        loss = super().actor_loss(nets, batch)
        if self.how == "item":
            return loss * (loss.abs().mean().item() + 1)
        if self.how == "numpy":
            return loss * float(np.abs(loss.detach().numpy()).mean() + 1)
        return loss if loss.mean() > 0 else 2 * loss


class Unsound(mtsac.Objective):
    """Breaks the rule that `how` names."""

    def __init__(self, how):
        self.how, self.count, self.seen, self.late, self.grows = how, 0, [], None, torch.zeros(1)
        if how == "trains":
            self.weight = nn.Parameter(torch.ones(1))

    def critic_loss(self, nets, batch):
        loss = super().critic_loss(nets, batch)
        match self.how:
            case "reduces":
                return loss.mean()
            case "detaches":
                return loss.detach()
            case "counts":
                self.count += 1
            case "appends":
                self.seen.append(1)
            case "starts late":
                self.late = loss.detach()
            case "grows":
                self.grows = loss.detach()
            case "shuffles":
                random.shuffle([1, 2])
            case "logs":
                self.log("updates", 1.0)
            case "raises":
                return 1 / 0
        return loss


class Spy(mtsac.GradientRule):
    """Records the gradients and losses that a rule is given."""

    seen: ClassVar = collections.deque(maxlen=6)  # a class attribute, so that it does not count as state

    def combine(self, gradients, losses):
        self.seen.append((gradients, losses))
        self.log("tasks_seen", len(losses))
        return gradients.mean(0)


class FirstOnly(mtsac.GradientRule):
    """Trains only the first task, by weighing the losses."""

    def weigh(self, losses):
        return torch.eye(self.tasks)[0] * self.tasks


class FirstGradient(mtsac.GradientRule):
    """Trains only the first task, by picking its gradient."""

    def combine(self, gradients, losses):
        return gradients[0]


class Unreduced(mtsac.GradientRule):
    """Returns a gradient of the wrong shape."""

    def combine(self, gradients, losses):
        return gradients


class Net(nn.Module):
    """A network with a random tensor outside its state_dict. `how` adds an auxiliary loss, or breaks a rule."""

    def __init__(self, inputs, outputs, tasks, how=""):
        super().__init__()
        self.how, self.pulled = how, nn.Parameter(torch.zeros(()))
        self.register_buffer("calls", torch.zeros(()))
        self.projection = (
            torch.tensor(np.random.randn(inputs, 8), dtype=torch.float32) if how == "numpy" else torch.randn(inputs, 8)
        )
        self.layers = nn.Sequential(
            nn.Dropout() if how == "dropout" else nn.Identity(), nn.Linear(8, outputs + (how == "wide"))
        )

    def forward(self, features, task):
        outputs = self.layers((features @ self.projection).sin())
        match self.how:
            case "auxiliary":
                mtsac.log("pulled", self.pulled)
                return outputs, (self.pulled - 1).square()
            case "counts":
                self.calls += 1
            case "noisy":
                return outputs + torch.randn_like(outputs)
        return outputs


class Shrunk(Separate):
    """Returns an auxiliary loss for each row."""

    takes_settings, vectorisable, takes_rows_by_task = Separate.takes_settings, True, True

    def forward(self, features, task):
        outputs = super().forward(features, task)
        return outputs, (outputs - 1).square().sum(-1)


class EasyFirst(mtsac.Suite):
    """The first two start states always succeed. With `skill`, the rest succeed while the policy is untrained."""

    tasks = ("only",)
    official_episodes = 7

    def make(self, name, skill=False):
        class Task(Target):
            def reset(self, seed=None, options=None):
                self.easy = seed < 2
                return super().reset(seed=seed)

            def step(self, action):
                return *super().step(action)[:4], {"success": self.easy or (skill and action[0] < 0.2)}

        return Task()


class Notebook(mtsac.Sink):
    """Writes every call that it gets to a file."""

    def __init__(self, file):
        self.file = file

    def note(self, *words):
        with open(self.file, "a") as file:
            print(json.dumps(words), file=file)

    def open(self, config, folder, resumed_at):
        self.note("open", config.train.total_steps, resumed_at)

    def write(self, step, values):
        self.note("write", step, values)

    def finish(self, scores):
        self.note("finish", scores)

    def close(self):
        self.note("close")


class Failing(mtsac.Sink):
    def write(self, step, values):
        raise ConnectionError("the server is away")


class Misnamed(mtsac.Objective):
    def policy_loss(self, nets, batch):
        return self.actor_loss(nets, batch)


class HalfMisnamed(Cautious):
    def q_loss(self, nets, batch):
        return self.critic_loss(nets, batch)


class Idle(mtsac.GradientRule):
    pass


class Mute(mtsac.Sink):
    def log(self, step, values):
        pass


class Normed(nn.Module):
    """A network with BatchNorm and Dropout."""

    def __init__(self, inputs, outputs, tasks, drop=0.0):
        super().__init__()
        self.norm = nn.BatchNorm1d(inputs, momentum=0.2)
        self.layers = nn.Sequential(nn.Linear(inputs, 32), nn.Dropout(drop), nn.ReLU(), nn.Linear(32, outputs))

    def forward(self, features, task):
        return self.layers(self.norm(features))


class Infinite(mtsac.Objective):
    """Has an infinite actor loss once 60% of the budget is spent."""

    def actor_loss(self, nets, batch):
        return super().actor_loss(nets, batch) / (nets.progress < 0.6)


class WithModel(mtsac.SAC):
    """Also trains a model of the reward."""

    def networks(self):
        return super().networks() | {"model": mtsac.Trained(0.02, lambda: Net(self.actions, 1, self.tasks))}

    def round(self, nets, rows):
        super().round(nets, rows)
        nets.step("model", self.model_loss, rows)

    def model_loss(self, nets, batch):
        return (nets.call("model", batch.action)[:, 0] - batch.reward).square()


class Latest(mtsac.Sampler):
    """Always draws each task's newest row."""

    def __init__(self):
        self.latest = torch.zeros(self.tasks, dtype=torch.long)

    def add(self, task, index, solved):
        self.latest = torch.where(torch.arange(self.tasks) == task, len(solved) - 1, self.latest)

    def draw(self, task, uniform, size):
        self.log("place", self.latest)
        return self.latest[task], torch.ones_like(uniform)


class Shrinking(mtsac.SAC):
    """Shrinks and perturbs the critics every 8 updates, and counts how often."""

    def __init__(self):
        self.resets = torch.zeros(())

    def between_rounds(self, nets, updates):
        if updates % 8 == 0:
            self.resets = self.resets + 1
            nets.reset("critics", keep=0.5)


class ByName(nn.Module):
    """An encoder or a network that takes its inputs by name, and sums a linear map of each observation key."""

    def __init__(self, inputs, outputs, tasks, parts):
        super().__init__()
        self.parts = parts
        self.maps = nn.ModuleDict({name: nn.Linear(shape[-1], outputs) for name, shape in parts.items()})

    def forward(self, parts, task):
        assert {name: tuple(part.shape[1:]) for name, part in parts.items()} == self.parts
        return sum(self.maps[name](part.mean((1, 2)) if part.ndim == 4 else part) for name, part in parts.items())


class PlainBodies(mtsac.Suite):
    """A suite whose body has many joints, and which still asks for SAC's plain critics."""

    tasks = ("wide",)

    def make(self, name):
        return gymnasium.make("toys:Wide-v0", joints=8, max_episode_steps=1000)

    @classmethod
    def defaults(cls, given):
        return {"sac.objective": "sac"}


class OwnLosses(mtsac.SAC):
    losses = Cautious
