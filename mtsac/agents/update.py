"""An agent's round as a pure function of state and inputs, which is what an engine runs.

The state's names are those in a resume state: `NETWORK.weights`, `.target` and `.optimizer.*`, and the parts' own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mtsac.agents import sharing
from mtsac.agents.assembly import Assembly
from mtsac.agents.nets import Noise
from mtsac.agents.round import Round, membership
from mtsac.engine.flat import means, vector_of
from mtsac.engine.part import State, beside, copied, holding, overrides, state_of
from mtsac.errors import InputError
from mtsac.extensions import logged_values
from mtsac.networks.building import prepare
from mtsac.replay.batches import sample, tasks_by_share, tasks_in_groups
from mtsac.replay.buffer import Replay
from mtsac.replay.rows import row_bytes

_MADE_UP_ROWS = 16  # for each task


class Report(NamedTuple):
    """Of the round's last batch."""

    overall: State
    by_task: State  # NaN for a task that had no row in it
    logged: State  # by the parts
    judged: list[Tensor]  # for the sampler, if it asks: the task, index and critic loss of each of the round's rows


class Update:
    """Its state's `diverged` is 0, or 1 more than the place in `suspects` of the first that was not finite."""

    def __init__(self, assembly: Assembly) -> None:
        self.assembly, self.settings = assembly, assembly.settings
        self.normals_used, self.suspects = 0, list[str]()  # in the latest round
        self._batch_size = assembly.group * assembly.tasks or self.settings.batch_size

    def start(self, device: torch.device) -> tuple[State, State]:
        assembly = self.assembly
        if device.type == "cuda":
            _check_room(2 * assembly.tasks * self.settings.replay_size * row_bytes(assembly.spec), device)
        assembly.to(device)
        state = state_of(assembly.parts) | {"diverged": torch.zeros((), dtype=torch.long)}
        for name, network in assembly.networks.items():
            state |= fresh_state(assembly, name, network.first.to(device))
        shapes = {f"{name}.rate": () for name in assembly.networks} | {"tau": (), "progress": (), "imitation": ()}
        draws = {"uniform": (self.settings.actor_every, self._batch_size + 1), "normal": (self.normals_used,)}
        with device:
            self.replay = Replay(
                assembly.spec, self.settings, assembly.sampler, assembly.has_teacher or assembly.retains
            )
            own = {name: torch.zeros(shape) for name, shape in (shapes | draws).items()}
            self.inputs = self.replay.tensors | own | {"target_entropy": torch.zeros(assembly.tasks)}
        return {name: tensor.to(device, copy=True) for name, tensor in state.items()}, self.inputs

    def __call__(self, state: State, inputs: State, low_precision: bool = False) -> tuple[State, Report]:
        assembly = self.assembly
        for network in assembly.networks.values():
            network.flat.low_precision = low_precision
        own = copied({name: state[name] for name in state_of(assembly.parts)})  # which parts may change in place
        with logged_values.recording() as logged, holding(assembly.parts, own), beside(inputs["tau"]):
            nets = self._round(state, inputs)
            overall = {key: values.mean() for key, (values, _) in nets.reported.items()}
            by_task = {
                key: _by_task(*pair, assembly.tasks) for key, pair in nets.reported.items() if key != "actor_loss"
            }
            judged = map(torch.cat, zip(*nets.judged, strict=True)) if overrides(assembly.sampler, "update") else ()
            return nets.state | state_of(assembly.parts), Report(overall, by_task, means(logged), list(judged))

    def _round(self, state: State, inputs: State) -> Round:
        assembly, offsets, draws = self.assembly, inputs["uniform"][:, 0], inputs["uniform"][:, 1:].flatten()
        task, weight = (tasks_in_groups if assembly.group else tasks_by_share)(inputs, offsets, self._batch_size)
        rows = sample(inputs, assembly.sampler, task, weight, draws, assembly.spec)
        first = sharing.hand_out(assembly, state)
        nets = Round(assembly, dict(first), inputs, Noise(inputs["normal"]), task, [], {}, [])
        assembly.agent.round(nets, rows)
        nets.state["actor.weights"] = sharing.gather(nets, first)
        if not nets.checked:
            raise TypeError("round must call nets.step")
        self.normals_used, self.suspects = nets.noise.used, [name for name, _ in nets.checked]
        broken = ~torch.stack([number for _, number in nets.checked]).isfinite()
        culprit = (1 + broken.long().argmax()) * broken.any()
        nets.state["diverged"] = torch.where(state["diverged"] > 0, state["diverged"], culprit)
        return nets

    @contextmanager
    def made_up(self) -> Iterator[None]:
        inputs, generator, tasks = self.inputs, torch.Generator().manual_seed(0), self.assembly.tasks
        size = min(_MADE_UP_ROWS, self.settings.replay_size)
        columns = {name: inputs[name][:, :size] for name in ("numbers", "pixels", "steps", "ahead", "demonstration")}
        earlier = copied({name: tensor for name, tensor in inputs.items() if name not in columns})
        for name, tensor in columns.items():
            scale = {"pixels": 255, "ahead": size, "demonstration": 2}.get(name)
            numbers = torch.rand(tensor.shape, generator=generator)
            tensor.copy_((scale * numbers).floor() if scale else numbers)
        inputs["uniform"].copy_(torch.rand(inputs["uniform"].shape, generator=generator))
        inputs["normal"].copy_(torch.randn(inputs["normal"].shape, generator=generator))
        inputs["cumulative_shares"].copy_(torch.arange(1, tasks + 1) / tasks)
        values = {f"{name}.rate": 1e-4 for name in self.assembly.networks} | {
            "tau": 0.01,
            "progress": 0.5,
            "imitation": 1.0,
        }
        for name, value in (values | {"target_entropy": -1.0, "sizes": size}).items():
            inputs[name].fill_(value)
        for task in range(tasks):
            self.replay.announce(task, np.arange(size), np.zeros(size, bool))
        yield
        for name, tensor in earlier.items():
            inputs[name].copy_(tensor)

    def witnesses(self, state: State, report: Report) -> list[Tensor]:
        """Adam's first step is the same for any size of gradient, so the weights would say little."""
        moments = [tensor for name, tensor in state.items() if ".optimizer." in name]
        return [*moments, torch.stack(list(report.overall.values()))]


@dataclass
class Weights:
    """The networks, as an agent sees them between rounds."""

    assembly: Assembly
    state: State

    def weights(self, name: str) -> State:
        """A network's live tensors by name, an ensemble's stacked. They may be changed in place."""
        return self.assembly.networks[name].flat.named(self.state[f"{name}.weights"])

    def reset(self, name: str, keep: float = 0.0) -> None:
        """Draw a network anew, with its slow copy and its optimiser. It keeps this share of its present weights."""
        network, old = self.assembly.networks[name], self.state[f"{name}.weights"]
        prepare(modules := [network.build() for _ in range(network.plan.members or 1)], self.assembly.spec.task_names)
        new = torch.stack(list(map(vector_of, modules))).view(old.shape).to(old.device)
        for key, tensor in fresh_state(self.assembly, name, new.lerp(old, keep)).items():
            self.state[key].copy_(tensor)


def fresh_state(assembly: Assembly, name: str, weights: Tensor) -> State:
    network = assembly.networks[name]
    with beside(weights):
        state = {f"{name}.optimizer.{key}": tensor for key, tensor in network.optimizer.init(weights).items()}
    return {f"{name}.weights": weights} | state | ({f"{name}.target": weights} if network.plan.target else {})


def _by_task(values: Tensor, task: Tensor, tasks: int) -> Tensor:
    members = membership(task, tasks)
    return (members * values).sum(1) / members.sum(1)


def _check_room(needed: int, device: torch.device) -> None:
    """On a GPU, replay takes all of its memory at once."""
    torch.cuda.empty_cache()
    if needed > 0.9 * (free := torch.cuda.mem_get_info(device)[0]):
        raise InputError(
            f"'sac.replay_size' needs {needed / 1e9:.1f} GB, and {device} has {free / 1e9:.1f} GB free. "
            "Lower it, or set 'train.device: cpu'."
        )
