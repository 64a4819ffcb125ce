"""The SAC learner: replay, the random stream, and the engine that runs the update."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from mtsac.agents.sac.adam import weights_of
from mtsac.agents.sac.inheritance import take_over
from mtsac.agents.sac.placement import start_engine
from mtsac.agents.sac.rehearsal import check_parts
from mtsac.agents.sac.replay import Replay
from mtsac.agents.sac.update import Rates, Update
from mtsac.core import parts
from mtsac.core.experience import Transitions
from mtsac.core.settings import Config
from mtsac.core.snapshot import Tensors
from mtsac.core.spec import PolicySpec
from mtsac.errors import BadMessage, InputError, RunError
from mtsac.networks.building import plain_torch
from mtsac.networks.checks import within_memory

log = logging.getLogger(__name__)

_USUAL_FREEZE = 2000
_REPORTED = ("critic_loss", "actor_loss", "q", "entropy")
OWN_KEYS = frozenset((*_REPORTED, "engine", "temperature", "replay"))


class Sac:
    def __init__(self, config: Config, spec: PolicySpec, reserved_keys: frozenset[str] = frozenset()) -> None:
        self.updates = 0
        self._config, self._reserved_keys = config, reserved_keys | OWN_KEYS
        with plain_torch(config.train.threads), within_memory():
            check_parts(update := Update(config, spec), self._reserved_keys)
            self.engine = start_engine(update, config)
        self.update = self.engine.update
        self.replay = Replay(self.engine.inputs.stored, spec, config.sac)
        self._stream = torch.Generator(self.engine.device).manual_seed(config.seed).get_state()
        self._frozen_until = _actor_freeze(config)
        self._has_data = False
        self._pending_schedule: tuple[Sequence[float], float] | None = None

    def take(self, experience: Transitions, lag: int) -> None:
        decisions = sum(experience.trajectories.lengths) if experience.trajectories else 0
        if not decisions <= experience.steps <= decisions * self._config.policy.action_repeat:
            raise BadMessage(f"a chunk claims {experience.steps} steps for {decisions} decisions")
        if experience.relabelled and sum(experience.relabelled.lengths) > decisions * self._config.sac.hindsight:
            raise BadMessage("a chunk has more relabelled steps than 'sac.hindsight' allows")
        if experience.trajectories:
            self.replay.add(experience.trajectories, experience.relabelled)

    def forget(self, tasks: Sequence[int], only_relabelled: bool = False) -> None:
        for task in tasks:
            self.replay.forget(task)

    def schedule(self, task_weights: Sequence[float], progress: float) -> None:
        self._pending_schedule = task_weights, progress
        self._has_data = bool(self.replay.added.any())

    def can_learn(self, debt: float) -> bool:
        return self._has_data and debt >= self._config.sac.actor_every

    def learn(self, debt: float) -> int:
        if not (self.engine.ready() and self.can_learn(debt)):
            return 0
        self._apply_schedule()
        with (
            plain_torch(self._config.train.threads),
            self._own_stream(),
            parts.blamed("an update failed", kind=RunError),
        ):
            self.engine.inputs.uniform.uniform_()
            self.engine.inputs.normal.normal_()
            self.engine.step()
        self.updates += self._config.sac.actor_every
        return self._config.sac.actor_every

    def is_finite(self) -> bool:
        # Whatever else goes wrong reaches the losses within a round, and so does any part of a sum.
        trained = [self.engine.state[name].sum() for name in ("actor", "critics", "log_temperature")]
        return bool(torch.stack([*trained, *self.engine.report().overall.values()]).sum().isfinite())

    def tensors(self) -> Tensors:
        self._apply_schedule()
        weights, stored = weights_of(self.engine.state["actor"]).cpu(), self.replay.stored
        actor = {f"actor.{name}": part for name, part in self.update.actor.named(weights).items()}
        statistics = {"task_mean": stored.mean.cpu(), "task_scale": stored.scale.cpu()}
        return {name: tensor.numpy() for name, tensor in (actor | statistics).items()}

    def start_from(self, tensors: Tensors) -> None:
        weights = weights_of(self.engine.state["actor"])
        pieces = [tensors[f"actor.{name}"].ravel() for name in self.update.actor.named(weights)]
        weights.copy_(torch.tensor(np.concatenate(pieces)))
        self.replay.statistics.inherit(tensors["task_mean"], tensors["task_scale"])
        if self._frozen_until:
            log.info(
                f"the actor stands still for {self._frozen_until:,} updates, or untrained critics would undo it "
                "('train.actor_freeze_updates')"
            )

    def take_critics(self, state: Mapping[str, np.ndarray], matched: Mapping[int, int]) -> None:
        take_over(self.engine.state, self.update.critic, state, matched)
        self.replay.inherit_reward_scales(state, matched)

    def metrics(self) -> dict[str, Any]:
        report, names = self.engine.report(), self._config.task_names
        temperatures = weights_of(self.engine.state["log_temperature"]).exp().tolist()
        by_task = {key: values.tolist() for key, values in report.by_task.items()}
        return {
            "engine": self.engine.name,
            **{key: float(report.overall.get(key, 0.0)) for key in _REPORTED},
            "temperature": dict(zip(names, temperatures, strict=True)),
            "replay": int(self.replay.sizes.sum()),
            **{key: float(value) for key, value in report.logged.items() if key not in self._reserved_keys},
            "tasks": {name: {key: values[task] for key, values in by_task.items()} for task, name in enumerate(names)},
        }

    def state(self) -> dict[str, np.ndarray]:
        trained = {name: tensor.cpu().numpy() for name, tensor in self.engine.state.items()}
        random = {f"generator.{self.engine.device.type}": self._stream.numpy()}
        return trained | random | self.replay.state() | {"updates": np.array(self.updates)}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, tensor in self.engine.state.items():
            if name not in arrays or arrays[name].shape != tensor.shape:
                raise InputError(
                    f"the saved state has no '{name}' of shape {list(tensor.shape)}, so a part's code or kwargs have "
                    "changed. Put them back, or start a new run with --init-from."
                )
            tensor.copy_(torch.from_numpy(arrays[name]))
        if (name := f"generator.{self.engine.device.type}") in arrays:  # not after a move between CPU and GPU
            self._stream = torch.from_numpy(arrays[name])
        self.replay.restore(arrays)
        self.updates = int(arrays["updates"])

    def close(self) -> None:
        self.engine.close()

    def _apply_schedule(self) -> None:
        """Bring the update's inputs up to date: once, however many chunks have come in."""
        if self._pending_schedule is None:
            return
        (task_weights, progress), sac = self._pending_schedule, self._config.sac
        share = self._config.train.learning_rate_share(progress)
        frozen = self.updates < self._frozen_until
        rates = Rates(
            actor=0.0 if frozen else sac.actor_learning_rate * share,
            critic=sac.critic_learning_rate * share,
            temperature=0.0 if frozen else sac.temperature_learning_rate,
            tau=sac.tau,
            target_entropy=sac.target_entropy - sac.entropy_decline * progress,
            progress=progress,
        )
        self.engine.inputs.rates.copy_(torch.tensor(rates))
        self.replay.refresh(task_weights)
        if not frozen:  # or the thaw would wait for the next chunk
            self._pending_schedule = None

    @contextmanager
    def _own_stream(self) -> Iterator[None]:
        """Inside, torch's default generator is the run's, so whatever parts draw follows the seed and is resumed."""
        device = self.engine.device
        generator = torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]
        outer = generator.get_state()
        generator.set_state(self._stream)
        try:
            yield
        finally:
            self._stream = generator.get_state()
            generator.set_state(outer)


def _actor_freeze(config: Config) -> int:
    train = config.train
    if train.init_from is None:
        return 0
    if train.actor_freeze_updates is None:
        return 0 if train.init_critics else min(_USUAL_FREEZE, int(train.planned_updates / 4))
    return train.actor_freeze_updates
