"""The learner of every off-policy agent."""

import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from mtsac.acting.inheritance import grown, inherit_vector
from mtsac.acting.policy import Policy
from mtsac.agents.dry_run import checked_update
from mtsac.agents.free_sizes import free_sizes
from mtsac.agents.network_set import Weights, fresh_state
from mtsac.agents.update import Report, Update
from mtsac.engine.placement import start_engine
from mtsac.engine.plug_in import State, overrides, updating_state
from mtsac.engine.threads import Threads
from mtsac.errors import BadMessage, InputError, RunError
from mtsac.extensions import plugins
from mtsac.networks.building import plain_torch
from mtsac.networks.checks import within_memory
from mtsac.records.experience import Trajectories, Transitions
from mtsac.records.snapshot import Tensors, take_snapshot
from mtsac.records.spec import RESIDUAL_SHARE, PolicySpec
from mtsac.replay import rebuilding
from mtsac.replay.teacher import Teacher
from mtsac.settings.schema import Config

log = logging.getLogger(__name__)

_DEFAULT_FREEZE_UPDATES = 2000  # how long an inherited actor waits for new critics to catch up
_QUICK_ROUNDS_AT_ONCE = 5  # a small compiled round is so short that the trainer's loop around it would count
_REPORTED = ("critic_loss", "actor_loss", "q", "entropy")
OWN_KEYS = frozenset((*_REPORTED, "engine", "temperature", "replay"))  # the metrics that this learner logs itself


class OffPolicy:
    """Holds an agent's replay buffer and random generator, and the engine that runs its updates.

    Updates are made in rounds. A round is `sac.actor_every` updates of the critics, and one update of the actor.
    `ReplayLearner` describes the public methods.
    """

    def __init__(self, config: Config, spec: PolicySpec, reserved_keys: frozenset[str] = frozenset()) -> None:
        self.updates = 0
        self._config = config
        self._spec = spec
        self._reserved_keys = reserved_keys | OWN_KEYS
        has_user_plugins = any(plugins.is_own(kind, name) for _, kind, name in plugins.named_plugins(config))
        make_update = functools.partial(checked_update, config, reserved_keys=self._reserved_keys)
        sizes = [] if has_user_plugins else free_sizes(config, spec)
        larger_updates = [(size, functools.partial(make_update, larger)) for size, larger in sizes]
        with plain_torch(config.train.threads), within_memory():
            self.engine = start_engine(lambda: make_update(spec), config.train, has_user_plugins, larger_updates)
        update = self.engine.update
        assert isinstance(update, Update)
        self.update = update
        self.assembly = update.assembly
        self.replay = update.replay
        self._random_state = torch.Generator(self.engine.device).manual_seed(config.seed).get_state()
        self._frozen_until = _frozen_actor_updates(config)
        self._threads = Threads(fixed=config.train.deterministic)
        self._is_small = update.is_small
        self._has_data = False
        self._pending_schedule: tuple[Sequence[float], float] | None = None

    def take(self, experience: Transitions, lag: int) -> None:
        decisions = sum(experience.trajectories.lengths) if experience.trajectories else 0
        # A step of a batched simulator may give no row, or give its row only in the next chunk.
        batched_steps = sum(count.steps for count in experience.step_counts if self._config.tasks[count.task].vector)
        if not decisions <= experience.steps <= decisions * self._config.policy.action_repeat + batched_steps:
            raise BadMessage(f"a chunk claims {experience.steps} steps for {decisions} decisions")
        if experience.relabelled and sum(experience.relabelled.lengths) > decisions * self._config.sac.hindsight:
            raise BadMessage("a chunk has more relabelled steps than 'sac.hindsight' allows")
        if experience.trajectories:
            self.replay.add(experience.trajectories, experience.relabelled)

    def demonstrate(self, chunks: list[tuple[Trajectories, Trajectories | None]]) -> None:
        rings = [self.replay.rings[task] for task in {task for real, _ in chunks for task in real.tasks}]
        for ring in rings:
            ring.clear()
        while chunks:
            self.replay.add(*chunks.pop())
        for ring in rings:
            ring.keep()

    def add_demonstrations(self, episodes: Trajectories) -> None:
        self.replay.add(episodes)
        for task in set(episodes.tasks):
            self.replay.rings[task].keep()

    def learn_from(self, teacher: Teacher) -> None:
        self.replay.teacher = teacher

    def forget(self, tasks: Sequence[int], only_relabelled: bool = False) -> None:
        for task in tasks:
            self.replay.forget(task, only_relabelled)

    def forget_collected(self, task: int, rescale: bool) -> None:
        rebuilding.keep_only_demonstrations(self.replay, task)
        if rescale:
            self.replay.rewards.forget(task)

    def refill(self, trajectories: Trajectories, has_rewards: bool) -> None:
        if has_rewards:
            rebuilding.add_again(self.replay, trajectories)
        else:
            rebuilding.add_to_imitate(self.replay, trajectories, self._spec, self._config.sac)

    def retain(self, are_over: Sequence[bool]) -> None:
        self.replay.retained &= are_over
        if self.assembly.retains and (tasks := np.flatnonzero(are_over & ~self.replay.retained).tolist()):
            policy = Policy(take_snapshot(0, self._spec, self.tensors()), self._config.network)
            for task in tasks:
                self.replay.retain(task, policy)

    def lengthen_horizons(self, factors: Sequence[float]) -> None:
        self.replay.horizon_growth[:] = factors

    def schedule(self, task_weights: Sequence[float], progress: float) -> None:
        self._pending_schedule = task_weights, progress
        self._has_data = bool(np.dot(self.replay.sizes, task_weights))

    def can_learn(self, debt: float) -> bool:
        return self._has_data and debt >= self._config.sac.actor_every

    def learn(self, debt: float, workers_wait: bool = False) -> int:
        if not (self.engine.ready() and self.can_learn(debt)):
            return 0
        per_round = self._config.sac.actor_every
        is_quick = self.engine.name != "eager" and self._is_small
        rounds = int(min(debt // per_round, _QUICK_ROUNDS_AT_ONCE if is_quick else 1))
        train = self._config.train
        # While updates are eager, a compiler may be using the spare cores.
        cores_are_free = workers_wait and self.engine.name != "eager"
        most_threads = train.most_threads(self._is_small) if cores_are_free else train.threads
        with self._own_random_state():
            for _ in range(rounds):
                with self._threads.round(most_threads) as threads, plain_torch(threads):
                    self._run_round()
        return rounds * per_round

    def not_finite(self) -> str | None:
        if position := int(self.engine.state["diverged"]):
            return self.update.checked_names[position - 1]
        sums = {name: self.engine.state[f"{name}.weights"].sum() for name in self.assembly.networks}
        return next((f"a weight of the {name}" for name, total in sums.items() if not math.isfinite(total)), None)

    def tensors(self) -> Tensors:
        self._apply_schedule()
        actor_inputs = self._spec.inputs.actor_number_size
        tensors = {f"task_{name}": self.engine.inputs[name][:, :actor_inputs].cpu() for name in ("mean", "scale")}
        if self._spec.base:
            tensors[RESIDUAL_SHARE] = torch.full((1,), self._residual_share())
        for network in self.assembly.published:
            named = self.assembly.networks[network].flat.named(self.engine.state[f"{network}.weights"].cpu())
            tensors |= {f"{network}.{name}": tensor for name, tensor in named.items()}
        return {name: tensor.numpy() for name, tensor in tensors.items()}

    def start_from(self, tensors: Tensors) -> None:
        for network in self.assembly.published:
            names = self.assembly.networks[network].flat.module.state_dict()
            self._reset_network(network, np.concatenate([tensors[f"{network}.{name}"] for name in names], axis=None))
        self.replay.statistics.inherit(tensors["task_mean"], tensors["task_scale"])
        if self._frozen_until:
            log.info(
                f"the actor stands still for {self._frozen_until:,} updates, or untrained critics would undo it "
                "('train.actor_freeze_updates')"
            )

    def take_critics(
        self, state: Mapping[str, np.ndarray], matched: Mapping[int, int], same_rewards: Mapping[int, int]
    ) -> None:
        """Load every network except the policy's from another run's state. Their optimisers start afresh."""
        for name in self.assembly.networks.keys() - self.assembly.published:
            ours = self.engine.state[f"{name}.weights"].cpu()
            theirs = state.get(f"{name}.weights", np.empty(0))
            named = self.assembly.networks[name].flat.named
            if ours.shape[:-1] != theirs.shape[:-1]:
                theirs = np.empty((*ours.shape[:-1], 0))  # `inherit_vector` refuses this shape
            pairs = zip(torch.atleast_2d(ours), np.atleast_2d(theirs), strict=True)  # type: ignore[no-untyped-call]
            tasks = len(state["best_reward"])
            self._reset_network(name, np.stack([inherit_vector(old, named(new), tasks, matched) for new, old in pairs]))
        for name, array in self.replay.rewards.state().items():  # the critics' values are in these reward scales
            array[list(same_rewards)] = state[name][list(same_rewards.values())]

    def metrics(self) -> dict[str, Any]:
        report = self.engine.report() or Report({}, {}, {}, [])
        names = self._config.task_names
        temperatures = self.engine.state.get("temperature.weights", torch.full((len(names),), -math.inf)).exp().tolist()
        by_task = {key: values.tolist() for key, values in report.by_task.items()}
        return {
            "engine": self.engine.name,
            **dict.fromkeys(_REPORTED if self.assembly.critic else (), 0.0),
            **{key: float(value) for key, value in report.overall.items()},
            "temperature": dict(zip(names, temperatures, strict=True)),
            "replay": int(self.replay.sizes.sum()),
            **{key: float(value) for key, value in report.logged.items() if key not in self._reserved_keys},
            "tasks": {name: {key: values[task] for key, values in by_task.items()} for task, name in enumerate(names)},
        }

    def state(self) -> dict[str, np.ndarray]:
        self._apply_schedule()
        trained = {name: tensor.cpu().numpy() for name, tensor in self.engine.state.items()}
        random = {f"generator.{self.engine.device.type}": self._random_state.numpy()}
        return trained | random | self._replay_state() | {"updates": np.array(self.updates)}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        tasks = len(arrays["best_reward"])
        for name, tensor in self.engine.state.items():
            saved = arrays.get(name)
            if saved is not None and tasks < self.assembly.tasks:
                saved = grown(saved, tensor.cpu().numpy(), self._weight_splitter(name), tasks)
            if saved is None or saved.shape != tensor.shape:
                raise InputError(
                    f"the saved state has no '{name}' of shape {list(tensor.shape)}, so a plug-in's code or kwargs "
                    "have changed. Put them back, or start a new run with --init-from."
                )
            tensor.copy_(torch.from_numpy(saved))
        if (name := f"generator.{self.engine.device.type}") in arrays:  # absent after a move between CPU and GPU
            self._random_state = torch.from_numpy(arrays[name])
        self.replay.restore(arrays)
        self.updates = int(arrays["updates"])

    def close(self) -> None:
        self.engine.close()

    def _run_round(self) -> None:
        engine, agent = self.engine, self.assembly.agent
        self._apply_schedule()
        if self._spec.base:
            engine.inputs[RESIDUAL_SHARE].fill_(self._residual_share())
        engine.inputs["uniform"].uniform_()
        engine.inputs["normal"].normal_()
        engine.step()
        self.updates += self._config.sac.actor_every
        if overrides(self.assembly.sampler, "update") and (sampler_feedback := engine.report().sampler_feedback):
            self.replay.report(*sampler_feedback)
        if overrides(agent, "between_rounds"):
            with updating_state(self.assembly.plug_ins, engine.state):
                agent.between_rounds(Weights(self.assembly, engine.state), self.updates)

    def _replay_state(self) -> dict[str, np.ndarray]:
        """Return the replay's arrays. Of an external task's rows, only its demonstrations are among them.

        No stored episode has the labels that `retain` writes. But an external task has no phase, and is never retained.
        """
        state = self.replay.state(without_rows_of=self._config.external)
        for task in self._config.external:
            if (ring := self.replay.rings[task]).kept:
                arrays = rebuilding.state_of_demonstrations(ring, self._spec)
                state |= {f"replay.{task}.{name}": array for name, array in arrays.items()}
        return state

    def _weight_splitter(self, key: str) -> Callable[[np.ndarray], State] | None:
        """Return a function that splits the state's entry `key` into a network's named tensors.

        Return None if the entry is not laid out like a network's weights.
        """
        network = self.assembly.networks.get(key.partition(".")[0])
        if network is None or self.engine.state[key].shape[-1:] != network.initial_weights.shape[-1:]:
            return None
        return lambda vector: network.flat.named(torch.from_numpy(vector))

    def _reset_network(self, name: str, vectors: np.ndarray) -> None:
        """Give a network these weights, and reset its target network and its optimiser to match."""
        current = self.engine.state[f"{name}.weights"]
        weights = torch.tensor(vectors).view_as(current).to(current)
        for key, tensor in fresh_state(self.assembly, name, weights).items():
            self.engine.state[key].copy_(tensor)

    def _residual_share(self) -> float:
        """Return how much of `policy.residual` the policy may use by now. An inherited policy may use all of it."""
        if self._config.train.init_from:
            return 1.0
        return min(self.updates / max(self._config.sac.residual_updates, 1), 1.0)

    def _apply_schedule(self) -> None:
        """Write the latest `schedule` into the update's inputs. This is done once, however many chunks have come in."""
        if self._pending_schedule is None:
            return
        task_weights, progress = self._pending_schedule
        sac = self._config.sac
        inputs = self.engine.inputs
        rate_share = self._config.train.learning_rate_share(progress)
        actor_is_frozen = self.updates < self._frozen_until
        for name, network in self.assembly.networks.items():
            is_frozen = actor_is_frozen and name in (*self.assembly.published, "temperature")
            rate = network.plan.rate * (1 if network.plan.plain else rate_share)
            inputs[f"{name}.rate"].fill_(0.0 if is_frozen else rate)
        inputs["tau"].fill_(sac.tau)
        inputs["imitation"].fill_(
            sac.imitation * sac.final_imitation ** (0 if self._config.train.is_offline else progress)
        )
        inputs["progress"].fill_(progress)
        entropy = sac.target_entropy - sac.entropy_decline * progress
        # The largest entropy is log 2 for each continuous dimension, and log n for a choice among n options.
        option_counts = self.assembly.option_counts
        dimensions = torch.tensor(self._spec.spaces.action_sizes) - sum(option_counts)
        inputs["target_entropy"].copy_(dimensions * entropy + sum(map(math.log, option_counts)) * math.exp(entropy) / 2)
        if self._spec.base:
            inputs["residual_penalty"].fill_(sac.residual_penalty * (1 - progress))
        self.replay.refresh(task_weights)
        if not actor_is_frozen:  # until then, apply it in each round, so that the freeze ends without a new chunk
            self._pending_schedule = None

    @contextmanager
    def _own_random_state(self) -> Iterator[None]:
        """Give torch's default generator the run's own state for the duration of the block.

        Whatever plug-ins draw at random then follows the run's seed, and continues after a resume.
        """
        device = self.engine.device
        generator = torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]
        callers_state = generator.get_state()
        generator.set_state(self._random_state)
        try:
            with plugins.blamed("an update failed", kind=RunError):
                yield
        finally:
            self._random_state = generator.get_state()
            generator.set_state(callers_state)


def _frozen_actor_updates(config: Config) -> int:
    """Return for how many updates an actor from `--init-from` is frozen while the critics catch up."""
    train = config.train
    if train.init_from is None or config.only_imitates:
        return 0
    if train.actor_freeze_updates is None:
        return 0 if train.init_critics else min(_DEFAULT_FREEZE_UPDATES, int(train.planned_updates / 4))
    return train.actor_freeze_updates
