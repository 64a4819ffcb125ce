"""The SAC learner: replay, the state that the update works on, and the engine that runs it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from mtsac.agents.sac.engines import choose_device, choose_engine
from mtsac.agents.sac.replay import Replay
from mtsac.agents.sac.update import REPORTED, Blueprint, Rates, SacUpdate, State
from mtsac.core.settings import Config
from mtsac.core.snapshot import Tensors
from mtsac.core.spec import PolicySpec
from mtsac.errors import BadMessage
from mtsac.wire.messages import Transitions

# An inherited actor stands still this long, or untrained critics would undo it.
_CRITIC_HEAD_START = 2000


class Sac:
    def __init__(self, config: Config, spec: PolicySpec) -> None:
        self.updates = 0
        self._config = config
        self._device = choose_device(config.train.device)
        torch.set_num_threads(config.train.threads)
        self.update = SacUpdate(Blueprint.of(config, spec), config.seed)
        initial = self.update.initial_state(config.sac.initial_temperature)
        self.current = State(*(tensor.to(self._device) for tensor in initial))
        data, self._noise, self._rates = self.update.empty_inputs(self._device)
        self.replay = Replay(data, spec, config.sac)
        self._generator = torch.Generator(self._device).manual_seed(config.seed)
        self._has_data = False
        self._steering: tuple[Sequence[float], float] | None = None
        self.engine = choose_engine(self.update, config.train, self._device)

    def take(self, experience: Transitions, lag: int) -> None:
        decisions = sum(experience.trajectories.lengths) if experience.trajectories else 0
        if not decisions <= experience.steps <= decisions * self._config.policy.action_repeat:
            raise BadMessage(f"a chunk claims {experience.steps} steps for {decisions} decisions")
        if experience.trajectories:
            self.replay.add(experience.trajectories)

    def steer(self, task_weights: Sequence[float], progress: float) -> None:
        self._steering = task_weights, progress
        self._has_data = bool(self.replay.added.any())

    def _catch_up(self) -> None:
        """Bring the update's inputs up to date: once, however many chunks have come in."""
        if self._steering is None:
            return
        (task_weights, progress), sac, self._steering = self._steering, self._config.sac, None
        share = self._config.train.learning_rate_share(progress)
        target_entropy = sac.target_entropy - sac.entropy_decline * progress
        held = self._config.train.init_from is not None and self.updates < _CRITIC_HEAD_START
        actor, temperature = (0.0, 0.0) if held else (sac.actor_learning_rate * share, sac.temperature_learning_rate)
        rates = Rates(actor, sac.critic_learning_rate * share, temperature, sac.tau, target_entropy)
        self._rates.copy_(torch.tensor(rates))
        self.replay.refresh(task_weights)

    def can_learn(self, debt: float) -> bool:
        return self._has_data and debt >= self._config.sac.actor_every

    def learn(self, debt: float) -> int:
        if not (self.engine.ready() and self.can_learn(debt)):
            return 0
        self._catch_up()
        self._noise.uniform.uniform_(generator=self._generator)
        self._noise.normal.normal_(generator=self._generator)
        self.current = State(*self.engine([*self.current, *self.replay.data, *self._noise, self._rates]))
        self.updates += self._config.sac.actor_every
        return self._config.sac.actor_every

    def is_finite(self) -> bool:
        # Whatever else goes wrong reaches the losses within a round, and so does any part of a sum.
        state = self.current
        return bool(
            (state.report.sum() + state.actor.sum() + state.critics.sum() + state.log_temperature.sum()).isfinite()
        )

    def tensors(self) -> Tensors:
        self._catch_up()
        actor = {f"actor.{name}": part for name, part in self.update.actor.named(self.current.actor[0].cpu()).items()}
        statistics = {"task_mean": self.replay.data.mean.cpu(), "task_scale": self.replay.data.scale.cpu()}
        return {name: tensor.numpy() for name, tensor in (actor | statistics).items()}

    def start_from(self, tensors: Tensors) -> None:
        parts = [tensors[f"actor.{name}"].ravel() for name in self.update.actor.named(self.current.actor[0])]
        self.current.actor[0] = torch.tensor(np.concatenate(parts))
        self.replay.inherit_statistics(tensors["task_mean"], tensors["task_scale"])

    def metrics(self) -> dict[str, Any]:
        temperatures = dict(zip(self._config.task_names, self.current.log_temperature[0].exp().tolist(), strict=True))
        losses = dict(zip(REPORTED, self.current.report.tolist(), strict=True))
        return {
            "engine": self.engine.name,
            **losses,
            "temperature": temperatures,
            "replay": int(self.replay.sizes.sum()),
        }

    def state(self) -> dict[str, np.ndarray]:
        trained = {name: tensor.cpu().numpy() for name, tensor in self.current._asdict().items()}
        random = {f"generator.{self._device.type}": self._generator.get_state().numpy()}
        return trained | random | self.replay.state() | {"updates": np.array(self.updates)}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, tensor in self.current._asdict().items():
            tensor.copy_(torch.from_numpy(arrays[name]))
        if (name := f"generator.{self._device.type}") in arrays:  # not after a move between CPU and GPU
            self._generator.set_state(torch.from_numpy(arrays[name]))
        self.replay.restore(arrays)
        self.updates = int(arrays["updates"])

    def close(self) -> None:
        self.engine.close()
