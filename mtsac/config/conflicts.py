"""Rules that span settings: which combinations work."""

import re
from collections.abc import Iterator

from mtsac.envs.task_set import TaskSet
from mtsac.extensions import plugins
from mtsac.settings.keys import flatten
from mtsac.settings.schema import Config, OwnRecipe, take_turns


def conflicts(config: Config) -> Iterator[tuple[str, str]]:
    """Yield the key to blame and what is wrong with it."""
    yield from _with_tasks(config)
    yield from _with_recipe(config)
    yield from _with_turns(config)
    yield from _with_parts(config)
    train = config.train
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", train.device):
        yield "train.device", f"must be auto, cpu, cuda or cuda:N, not '{train.device}'."
    if config.workers.ray_address and config.workers.launcher != "ray":
        yield "workers.ray_address", "has no effect without 'workers.launcher: ray'. Set that too."
    for key, given in (("train.init_critics", train.init_critics), ("train.init_tasks", train.init_tasks)):
        if given and train.init_from is None:
            yield key, "has no effect without --init-from."
    if unknown := train.init_tasks.keys() - set(config.task_names):
        yield "train.init_tasks", f"names '{min(unknown)}', which is not among this run's tasks."
    if unknown := {source.task for source in config.demonstrations if source.task} - set(config.task_names):
        yield "demonstrations", f"names '{min(unknown)}', which is not among this run's tasks."
    if train.stop_at is not None and not config.eval.episodes:
        yield "train.stop_at", "needs scores, and 'eval.episodes' is 0."
    if train.offline_updates and not config.demonstrations:
        yield "train.offline_updates", "has no effect without 'demonstrations'."
    if config.only_imitates and not (
        config.sac.imitation and (train.teacher or config.demonstrations or config.external)
    ):
        yield "algorithm", "is imitation, which needs 'train.teacher' or 'demonstrations', and 'sac.imitation' above 0."
    if config.only_imitates and config.sac.critics_see:
        yield "sac.critics_see", "has no effect, since imitation has no critics. Set 'algorithm: sac' to have them."
    if train.deterministic and config.workers.collectors == 0:
        yield "workers.collectors", "is 0, but 'train.deterministic' needs a known number of collectors."
    if train.deterministic and train.device.startswith("cuda"):
        yield "train.device", "is a GPU, which adds in any order, so 'train.deterministic' cannot hold. Remove one."
    if config.off_policy:
        if train.updates_per_step == 0:
            yield "train.updates_per_step", "is 0, so nothing would be learned. Try 0.1."
        if train.max_debt < config.sac.actor_every:
            yield (
                "train.max_debt",
                (
                    f"would deadlock: collectors would wait before the learner owes a round of "
                    f"{config.sac.actor_every} updates ('sac.actor_every'). Raise it."
                ),
            )
    else:
        if config.workers.chunk_episodes != 1:
            yield "workers.chunk_episodes", "is for SAC: an A3C worker steps one episode at a time. Remove it."
        for key in (
            "train.warmup_steps",
            "train.updates_per_step",
            "train.guided_share",
            "train.pushed_share",
            "train.teacher",
            "sac.hindsight",
            "sac.critics_see",
            "demonstrations",
        ):
            if flatten(config)[key]:
                yield key, "is for SAC: under A3C the trainer gets gradients, not transitions. Remove it."


def _with_tasks(config: Config) -> Iterator[tuple[str, str]]:
    task_set, features = TaskSet(config), config.policy.features
    for task, suite in zip(config.tasks, task_set.suite_of, strict=True):
        if features not in suite.features:
            yield "policy.features", f"is '{features}', which task '{task.name}' does not offer. Use 'raw'."
    for suite in task_set.suites:
        yield from suite.conflicts()


def _with_recipe(config: Config) -> Iterator[tuple[str, str]]:
    name = config.recipe.base if isinstance(config.recipe, OwnRecipe) else config.recipe
    if name and (name == "a3c") == config.off_policy:
        yield "recipe", f"asks for '{name}', which is no recipe for the algorithm '{config.algorithm}'. Remove it."


def _with_turns(config: Config) -> Iterator[tuple[str, str]]:
    if not any(task.collect for task in config.tasks):
        yield "tasks", "has none that is collected. To score a policy alone, use `mtsac evaluate --task`."
    for name, head in config.held_out.items():
        if head != name and config.held_out.get(head, head) != head and head in config.task_names:
            yield "tasks", f"has '{name}' act as '{head}', which acts as another itself. Name that one."
    if shown := {source.task for source in config.demonstrations} & config.held_out.keys():
        yield "demonstrations", f"names '{shown.pop()}', which has 'collect: false', and so is never trained."
    reached = 0
    for turn in sorted((config.tasks[task].turn for task in config.simulated), key=lambda turn: turn.start):
        reached = max(reached, turn.stop) if turn.start <= reached else reached
    if take_turns(config.tasks) and reached < config.train.total_steps:
        yield (
            "tasks",
            f"has none that is collected at step {reached:,}, of {config.train.total_steps:,}. Check 'collect'.",
        )


def _with_parts(config: Config) -> Iterator[tuple[str, str]]:
    for key, kind, name in plugins.named_parts(config):
        if problem := plugins.misnaming(kind, name):
            yield key, problem
    for name in config.log.sinks:
        if problem := plugins.misnaming("sink", name):
            yield "log.sinks", f"has a name that {problem}"
