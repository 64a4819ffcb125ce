"""Finds settings that are each valid alone, but cannot work together."""

import re
from collections.abc import Iterator

import msgspec

from mtsac.envs.task_set import TaskSet
from mtsac.errors import suggest
from mtsac.extensions import plugins
from mtsac.settings.keys import describe_type, flatten
from mtsac.settings.schema import GIVEN, Config, OwnRecipe, SoftModuleSizes, has_phases

Conflict = tuple[str, str]  # the key to change, and the rest of a sentence that starts with that key

_NEED_REPLAY = (
    "train.warmup_steps", "train.updates_per_step", "train.guided_share", "train.pushed_share", "train.teacher",
    "sac.hindsight", "sac.critics_see", "demonstrations", "policy.base",
)  # fmt: skip


def conflicts(config: Config) -> Iterator[Conflict]:
    """Yield each conflict among a config's settings."""
    yield from _with_suites(config)
    yield from _with_recipe(config)
    yield from _with_phases(config)
    yield from _with_plugin_names(config)
    yield from _with_soft_module_sizes(config)
    yield from _with_missing_settings(config)
    yield from _with_imitation(config)
    yield from _with_devices(config)
    yield from _with_off_policy_pacing(config) if config.off_policy else _with_a3c(config)


def _with_suites(config: Config) -> Iterator[Conflict]:
    task_set = TaskSet(config)
    features = config.policy.features
    for task, suite in zip(config.tasks, task_set.suite_of, strict=True):
        if features not in suite.features:
            yield "policy.features", f"is '{features}', which task '{task.name}' does not offer. Use 'raw'."
    for suite in task_set.suites:
        yield from suite.conflicts()


def _with_recipe(config: Config) -> Iterator[Conflict]:
    name = config.recipe.base if isinstance(config.recipe, OwnRecipe) else config.recipe
    recipe_is_off_policy = name != "a3c"
    if name and recipe_is_off_policy != config.off_policy:
        yield "recipe", f"asks for '{name}', which is not a recipe for the algorithm '{config.algorithm}'. Remove it."


def _with_phases(config: Config) -> Iterator[Conflict]:
    """Check each task's `collect` and `as`."""
    held_out = config.held_out
    if not any(task.collect for task in config.tasks):
        yield "tasks", "has none that is collected. To score a policy alone, use `mtsac evaluate --task`."
    for name, head in held_out.items():
        head_is_borrowed = held_out.get(head, head) != head
        if head != name and head_is_borrowed and head in config.task_names:
            yield "tasks", f"has '{name}' act as '{head}', which acts as another itself. Name '{held_out[head]}'."
    if untrained := {source.task for source in config.demonstrations} & held_out.keys():
        yield "demonstrations", f"names '{untrained.pop()}', which has 'collect: false', and so is never trained."
    gap, total = _first_step_without_a_task(config), config.train.total_steps
    if has_phases(config.tasks) and gap < total:
        yield "tasks", f"has none that is collected at step {gap:,}, of {total:,}. Check 'collect'."


def _first_step_without_a_task(config: Config) -> int:
    """Return the first step of the run at which no simulated task is collected."""
    phases = sorted((config.tasks[index].phase for index in config.simulated), key=lambda phase: phase.start)
    covered_until = 0
    for phase in phases:
        if phase.start <= covered_until:
            covered_until = max(covered_until, phase.stop)
    return covered_until


def _with_plugin_names(config: Config) -> Iterator[Conflict]:
    for key, kind, name in plugins.named_plugins(config):
        if problem := plugins.problem_with_name(kind, name):
            yield key, problem
    for name in config.log.sinks:
        if problem := plugins.problem_with_name("sink", name):
            yield "log.sinks", f"has a name that {problem}"


def _with_soft_module_sizes(config: Config) -> Iterator[Conflict]:
    """Find the sizes that a network of the family `soft_modules` cannot have."""
    network = config.network
    for key, family, kwargs in (
        ("network.kwargs", network.family, network.kwargs),
        ("network.critic_kwargs", network.critic_family or network.family, network.critic_kwargs or {}),
    ):
        known = [*SoftModuleSizes.__struct_fields__, "hidden", "layer_norm"]
        for name in kwargs.keys() - known if family == "soft_modules" else ():
            yield key, f"has '{name}', which soft_modules does not take.{suggest(name, known)}"
        for size in msgspec.structs.fields(SoftModuleSizes):
            if family != "soft_modules" or size.name not in kwargs:
                continue
            try:
                msgspec.convert(kwargs[size.name], size.type)
            except msgspec.ValidationError:
                yield key, f"has {size.name}: {kwargs[size.name]!r}, which must be {describe_type(size.type)}."


def _with_missing_settings(config: Config) -> Iterator[Conflict]:
    """Find the settings that need another setting, or a task, that the config lacks."""
    train = config.train
    if config.workers.ray_address and config.workers.launcher != "ray":
        yield "workers.ray_address", "has no effect without 'workers.launcher: ray'. Set that too."
    for key, value in (("train.init_critics", train.init_critics), ("train.init_tasks", train.init_tasks)):
        if value and train.init_from is None:
            yield key, "has no effect without --init-from."
    if unknown := train.init_tasks.keys() - set(config.task_names):
        yield "train.init_tasks", f"names '{min(unknown)}', which is not among this run's tasks."
    if unknown := {source.task for source in config.demonstrations if source.task} - set(config.task_names):
        yield "demonstrations", f"names '{min(unknown)}', which is not among this run's tasks."
    if train.is_offline and not (config.demonstrations and train.offline_updates):
        yield (
            "train.total_steps",
            "is 0, which trains offline. That needs 'demonstrations' and 'train.offline_updates'.",
        )
    if train.stop_at is not None and config.eval.episodes and not config.is_scored:
        yield "train.stop_at", "needs scores, and an offline run of an external task has none."
    if config.policy.base == GIVEN and (made := [task.name for task in config.tasks if task.suite != "external"]):
        yield "policy.base", f"is given, which only your own loop can do, and mtsac itself steps task '{made[0]}'."
    if train.stop_at is not None and not config.eval.episodes:
        yield "train.stop_at", "needs scores, and 'eval.episodes' is 0."
    if train.offline_updates and not config.demonstrations:
        yield "train.offline_updates", "has no effect without 'demonstrations'."


def _with_imitation(config: Config) -> Iterator[Conflict]:
    if not config.only_imitates:
        return
    has_expert = config.train.teacher or config.demonstrations or config.external
    if not (has_expert and config.sac.imitation):
        yield "algorithm", "is imitation, which needs 'train.teacher' or 'demonstrations', and 'sac.imitation' above 0."
    if config.sac.critics_see:
        yield "sac.critics_see", "has no effect, since imitation has no critics. Set 'algorithm: sac' to have them."


def _with_devices(config: Config) -> Iterator[Conflict]:
    """Check the learner's device, and what a deterministic run needs of the device and the workers."""
    train = config.train
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", train.device):
        yield "train.device", f"must be auto, cpu, cuda or cuda:N, not '{train.device}'."
    if train.deterministic and config.workers.collectors == 0:
        yield "workers.collectors", "is 0, but 'train.deterministic' needs a known number of collectors."
    if train.deterministic and train.device.startswith("cuda"):
        yield "train.device", "is a GPU, whose sums do not repeat exactly. Use the CPU, or drop 'train.deterministic'."


def _with_off_policy_pacing(config: Config) -> Iterator[Conflict]:
    if config.train.updates_per_step == 0:
        yield "train.updates_per_step", "is 0, so nothing would be learned. Try 0.1."
    if config.train.max_debt < config.sac.actor_every:
        problem = (
            "would deadlock: the collectors would wait before the learner can make a round of "
            f"{config.sac.actor_every} updates ('sac.actor_every'). Raise it."
        )
        yield "train.max_debt", problem


def _with_a3c(config: Config) -> Iterator[Conflict]:
    if config.workers.chunk_episodes != 1:
        yield "workers.chunk_episodes", "is for SAC: an A3C worker steps one episode at a time. Remove it."
    settings = flatten(config)
    for key in _NEED_REPLAY:
        if settings[key]:
            yield key, "is for SAC: under A3C the trainer gets gradients, not transitions. Remove it."
