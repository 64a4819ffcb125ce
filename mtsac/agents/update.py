"""One round of an algorithm, as a pure function of state and inputs. An engine runs this function, and may compile it.

The state is what a round changes: the weights, the target networks, and the optimisers' and plug-ins' tensors.
A resume state stores the state under the same names. The inputs are what the learner changes between rounds: the
replay buffer, the learning rates and the random numbers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mtsac.agents import shared_weights
from mtsac.agents.assembly import Assembly
from mtsac.agents.nets import Noise
from mtsac.agents.network_set import fresh_state
from mtsac.agents.round import Round, task_mask
from mtsac.engine.flat import mean_values
from mtsac.engine.plug_in import State, copied, on_device_of, overrides, state_of, using_state
from mtsac.errors import InputError
from mtsac.extensions import logged_values
from mtsac.records.spec import RESIDUAL_SHARE
from mtsac.replay.batches import sample, tasks_by_share, tasks_in_groups
from mtsac.replay.buffer import Replay
from mtsac.replay.ring import count_slots
from mtsac.replay.rows import row_bytes

_DUMMY_ROWS_PER_TASK = 16
_SMALL_WORK = 32e6  # weights times rows of a batch. Near this, float32 and bfloat16 products are equally fast.


class Report(NamedTuple):
    """The metrics of a round, from its last batch."""

    overall: State
    by_task: State  # NaN for a task that had no row in the batch
    logged: State  # what the plug-ins and the networks logged
    sampler_feedback: list[
        Tensor
    ]  # if the sampler has `update`: the task, index and critic loss of every row of the round


class Update:
    """The function that samples batches from the replay buffer and runs the algorithm's round on them.

    The state's entry `diverged` is 0 while training is sound. Once a target, a loss or a gradient is not finite,
    `suspects[diverged - 1]` is its name.
    """

    def __init__(self, assembly: Assembly) -> None:
        self.assembly = assembly
        self.settings = assembly.settings
        # Each round sets the next two.
        self.noise_size = 0  # how many normal numbers a round takes
        self.checked_names: list[str] = []
        self._batch_size = assembly.rows_per_task * assembly.tasks or self.settings.batch_size

    @property
    def is_small(self) -> bool:
        weights = sum(network.initial_weights.numel() for network in self.assembly.networks.values())
        return weights * self._batch_size < _SMALL_WORK and not self.assembly.spec.layout.has_images

    def start(self, device: torch.device) -> tuple[State, State]:
        """Make an empty replay buffer on the device. Return the initial state, and the inputs."""
        assembly = self.assembly
        if device.type == "cuda":
            _check_gpu_memory(
                assembly.tasks * count_slots(assembly.spec, self.settings) * row_bytes(assembly.spec), device
            )
        assembly.to(device)
        state = state_of(assembly.plug_ins) | {"diverged": torch.zeros((), dtype=torch.long)}
        for name, network in assembly.networks.items():
            state |= fresh_state(assembly, name, network.initial_weights.to(device))

        scalars = [*(f"{name}.rate" for name in assembly.networks), "tau", "progress", "imitation"]
        scalars += [RESIDUAL_SHARE, "residual_penalty"] if assembly.spec.base else []
        has_labels = assembly.has_teacher or assembly.retains
        with device:
            self.replay = Replay(assembly.spec, self.settings, assembly.sampler, has_labels, assembly.has_unknown_units)
            self.inputs = self.replay.tensors | {name: torch.zeros(()) for name in scalars}
            # For each batch: one number that shares the rows among the tasks, and then one number to pick each row.
            self.inputs["uniform"] = torch.zeros(self.settings.actor_every, 1 + self._batch_size)
            self.inputs["normal"] = torch.zeros(self.noise_size)
            self.inputs["target_entropy"] = torch.zeros(assembly.tasks)
        return {name: tensor.to(device, copy=True) for name, tensor in state.items()}, self.inputs

    def __call__(self, state: State, inputs: State, low_precision: bool = False) -> tuple[State, Report]:
        """Run one round. Return the new state and the metrics."""
        plug_ins = self.assembly.plug_ins
        for network in self.assembly.networks.values():
            network.flat.low_precision = low_precision
        plug_in_state = copied({name: state[name] for name in state_of(plug_ins)})  # plug-ins may change it in place
        with logged_values.recording() as logged, using_state(plug_ins, plug_in_state), on_device_of(inputs["tau"]):
            nets = self._run_round(state, inputs)
            overall = {key: values.mean() for key, (values, _) in nets.row_metrics.items()}
            by_task = {
                key: _task_means(values, task, self.assembly.tasks)
                for key, (values, task) in nets.row_metrics.items()
                if key != "actor_loss"
            }
            new_state = nets.state | state_of(plug_ins)
            return new_state, Report(overall, by_task, mean_values(logged), self._sampler_feedback(nets))

    def _run_round(self, state: State, inputs: State) -> Round:
        assembly = self.assembly
        task_offsets = inputs["uniform"][:, 0]
        row_draws = inputs["uniform"][:, 1:].flatten()
        choose_tasks = tasks_in_groups if assembly.rows_per_task else tasks_by_share
        task, weight = choose_tasks(inputs, task_offsets, self._batch_size)
        rows = sample(inputs, assembly.sampler, task, weight, row_draws, assembly.spec)

        before = shared_weights.copy_to_critics(assembly, state)
        noise = Noise(inputs["normal"])
        nets = Round(assembly, dict(before), inputs, noise, task, actor_passes=[], row_metrics={}, encoder_passes=[])
        assembly.agent.round(nets, rows)
        nets.state["actor.weights"] = shared_weights.merge_into_actor(nets, before)
        if not nets.must_be_finite:
            raise TypeError("round must call nets.step")
        self.noise_size = noise.used

        self.checked_names = [name for name, _ in nets.must_be_finite]
        is_broken = ~torch.stack([number for _, number in nets.must_be_finite]).isfinite()
        diverged = (1 + is_broken.long().argmax()) * is_broken.any()
        nets.state["diverged"] = torch.where(state["diverged"] > 0, state["diverged"], diverged)
        return nets

    def _sampler_feedback(self, nets: Round) -> list[Tensor]:
        if not overrides(self.assembly.sampler, "update"):
            return []
        return [torch.cat(column) for column in zip(*nets.critic_losses, strict=True)]

    @contextmanager
    def dummy_inputs(self) -> Iterator[None]:
        """Fill the inputs with dummy values that are the same on every device, and restore the inputs afterwards.

        Use this only while the replay buffer is empty, because its first rows are overwritten and not restored.
        """
        inputs, tasks = self.inputs, self.assembly.tasks
        generator = torch.Generator().manual_seed(0)
        size = min(_DUMMY_ROWS_PER_TASK, self.settings.replay_size)
        earlier = copied({name: tensor for name, tensor in inputs.items() if name not in self.replay.column_names})
        self.replay.fill_with_dummy_rows(size, generator)
        inputs["uniform"].copy_(torch.rand(inputs["uniform"].shape, generator=generator))
        inputs["normal"].copy_(torch.randn(inputs["normal"].shape, generator=generator))
        inputs["cumulative_shares"].copy_(torch.arange(1, tasks + 1) / tasks)
        constants = {"tau": 0.01, "progress": 0.5, "imitation": 1.0, "target_entropy": -1.0, "sizes": size}
        constants |= {RESIDUAL_SHARE: 1.0, "residual_penalty": 0.1} if self.assembly.spec.base else {}
        constants |= {f"{name}.rate": 1e-4 for name in self.assembly.networks}
        for name, value in constants.items():
            inputs[name].fill_(value)
        for task in range(tasks):
            self.replay.announce(task, np.arange(size), np.zeros(size, bool))
        yield
        for name, tensor in earlier.items():
            inputs[name].copy_(tensor)

    def tensors_to_compare(self, state: State, report: Report) -> list[Tensor]:
        """Return the optimisers' moments and the metrics, on which two devices must agree after a round.

        The weights would show little, because Adam's first step has the same size for any gradient.
        """
        moments = [tensor for name, tensor in state.items() if ".optimizer." in name]
        return [*moments, torch.stack(list(report.overall.values()))]


def _task_means(values: Tensor, task: Tensor, tasks: int) -> Tensor:
    in_task = task_mask(task, tasks)
    return (in_task * values).sum(1) / in_task.sum(1)


def _check_gpu_memory(needed: int, device: torch.device) -> None:
    """Refuse a replay buffer that does not fit. On a GPU, the buffer takes all of its memory at the start."""
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    if needed > 0.9 * free:
        raise InputError(
            f"'sac.replay_size' needs {needed / 1e9:.1f} GB, and {device} has {free / 1e9:.1f} GB free. "
            "Lower it, or set 'train.device: cpu'."
        )
