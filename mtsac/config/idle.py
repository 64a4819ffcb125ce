"""Finds idle settings, so that no experiment varies a setting in vain.

A setting is idle if the user has changed it from its default, and it has no effect on this run. An example is
`sac.discount` under A3C.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress

from mtsac.config.defaults import defaults_for
from mtsac.envs.probe import TaskTraits
from mtsac.errors import InputError
from mtsac.extensions import plugins
from mtsac.settings import keys
from mtsac.settings.schema import FOLLOW_THE_TASKS, Config
from mtsac.spaces.task_spaces import Spaces

Rule = tuple[Collection[str], str]  # the keys that have no effect, and the reason

_TEMPERATURE = (
    "sac.temperature_learning_rate", "sac.initial_temperature", "sac.target_entropy", "sac.entropy_decline",
    "sac.temperature_weights",
)  # fmt: skip
_CRITICS = (
    "sac.critic_learning_rate", "sac.tau", "sac.twin_value", "sac.critic_loss", "sac.critics", "sac.discount",
    "sac.n_step", "sac.reward_scale", "sac.normalize_rewards", "sac.normalize_returns", "sac.objective",
    "sac.objective_kwargs", "network.critic_hidden", "network.critic_family", "network.critic_kwargs",
    "train.actor_freeze_updates", "sac.horizon_growth",
)  # fmt: skip
_OFF_POLICY = (
    "algorithm_kwargs", "train.spare_updates_per_step", "train.max_debt", "train.noise_hold",
    "train.longest_noise_hold", "train.spare_threads", "train.actor_freeze_updates", "train.varied_warmup",
)  # fmt: skip
_COLLECTORS = "workers.chunk_episodes", "train.pushed_share", "train.guided_share", "train.varied_warmup"
_EPISODE_CONTROL = "train.episode_steps", "eval.max_steps", "eval.stop_at_success", "metaworld.goal_seed"
_META_WORLD = "reward_version", "goals", "protocol", "cameras", "image_size", "look"


def idle_settings(config: Config, chosen: Collection[str]) -> dict[str, str]:
    """Map each idle key among `chosen` to a message. Leave out keys that can be judged only once the tasks are made."""
    rules = [
        ([key for key in idle_keys if key in chosen and not _default_needs_tasks(config, key)], reason)
        for idle_keys, reason in (*_rules(config), *_own_network_rules(config, chosen))
    ]
    return _changed_from_default(config, rules, {})


def idle_settings_for_tasks(config: Config, traits: Mapping[str, TaskTraits], spaces: Spaces) -> dict[str, str]:
    """Map each idle key that can be judged only once the tasks are made to a message."""
    return _changed_from_default(config, [*undecided_rules(config), *_image_rules(config, spaces)], traits)


def undecided_rules(config: Config) -> list[Rule]:
    """List the keys that have no effect, but whose default is not known until the tasks are made."""
    return [
        ([key for key in idle_keys if _default_needs_tasks(config, key)], reason)
        for idle_keys, reason in _rules(config)
    ]


def _default_needs_tasks(config: Config, key: str) -> bool:
    """Return whether the key's default is known only once the tasks are made."""
    unused_section = "a3c." if config.off_policy else "sac."
    return key in FOLLOW_THE_TASKS and not key.startswith(unused_section)


def _changed_from_default(config: Config, rules: Iterable[Rule], traits: Mapping[str, TaskTraits]) -> dict[str, str]:
    """Return a message for each key of `rules` to which the user has given a value other than its default."""
    given = keys.given(config) | {"tasks": config.tasks}
    reasons = {key: reason for idle_keys, reason in rules for key in idle_keys if key in given}
    if not reasons:
        return {}
    other_settings = {key: value for key, value in given.items() if key not in reasons}
    defaults = defaults_for(other_settings, traits)
    recipe_values = keys.flatten(keys.build(other_settings, defaults))
    # A setting's plain default, which it has without any recipe, is accepted too. Top-level keys have no plain default.
    other_defaults = {key: value for key, value in defaults.items() if key not in reasons or "." not in key}
    plain_values = keys.flatten(keys.build(other_settings, other_defaults))
    return {
        key: f"has no effect, since {reason}. Remove it."
        for key, reason in reasons.items()
        if given[key] not in (recipe_values[key], plain_values[key])
    }


def _rules(config: Config) -> Iterator[Rule]:
    """Yield the keys that have no effect on this run, whatever their values are."""
    yield from _off_policy_rules(config) if config.off_policy else _a3c_rules(config)
    yield from _task_rules(config)
    if config.train.init_from is None:
        yield ["train.actor_freeze_updates"], "the run has no --init-from"
    if not config.policy.base:
        yield ["policy.residual", "sac.residual_penalty", "sac.residual_updates"], "the run has no 'policy.base'"
    if not config.eval.episodes:
        yield ["eval.keep_top"], "'eval.episodes' is 0"


def _a3c_rules(config: Config) -> Iterator[Rule]:
    train = config.train
    yield [*_all_keys_in("sac"), *_OFF_POLICY], "this run trains a3c, whose settings are under 'a3c'"
    asks_for_speed = {
        "train.device": train.device.startswith("cuda"),
        "train.compile": train.compile is True,
        "train.precision": train.precision == "bfloat16",
    }
    yield [key for key, asks in asks_for_speed.items() if asks], "a3c runs eagerly on the CPU"
    if config.a3c.pushes_per_step == 1:
        yield ["a3c.combine"], "'a3c.pushes_per_step' is 1"


def _off_policy_rules(config: Config) -> Iterator[Rule]:
    sac = config.sac
    yield _all_keys_in("a3c"), f"this run trains {config.algorithm}, whose settings are under 'sac'"
    if config.only_imitates:
        yield [*_TEMPERATURE, *_CRITICS], "imitation has no critics and no temperature. 'algorithm: sac' has them"
    if config.algorithm == "td3" and sac.objective == "sac":
        yield _TEMPERATURE, "td3 has no temperature"
    if sac.sampler in ("uniform", "prioritized"):
        yield ["sac.success_weight"], f"'sac.sampler' is {sac.sampler}"
    if sac.gradient_rule == "mean":
        yield ["sac.gradient_rule_for"], "'sac.gradient_rule' is mean"
    if sac.objective == "categorical":
        yield ["sac.critic_loss"], "categorical critics have a loss of their own. 'sac.objective: sac' uses this one"
    if sac.normalize_rewards:
        yield ["sac.normalize_returns"], "'sac.normalize_rewards' takes its place, unless you set that to false"
    if sac.critics == 1:
        yield ["sac.twin_value"], "'sac.critics' is 1"
    if config.train.deterministic:
        yield ["train.spare_updates_per_step"], "a deterministic run makes no spare updates"
        yield ["train.spare_threads"], "a deterministic run uses no spare threads"
    if config.train.compile is False and config.train.precision == "bfloat16":
        yield ["train.precision"], "'train.compile' is off"


def _task_rules(config: Config) -> Iterator[Rule]:
    suites = {task.suite for task in config.tasks}
    if not any(plugins.is_own("suite", suite) or suite == "metaworld" for suite in suites):
        yield _keys_in("metaworld", _META_WORLD), "no task is from Meta-World"
        if "dmc" not in suites:
            yield ["metaworld.lean"], "no task is from Meta-World or DeepMind Control"
    if not config.metaworld.cameras:
        yield ["metaworld.image_size", "metaworld.look"], "'metaworld.cameras' is empty"
    if len(config.tasks) == 1:
        yield ["train.balance", "train.guided_share", "sac.temperature_weights"], "there is one task"
    if not config.simulated:
        yield _COLLECTORS, "all tasks are external, and no collector runs"
        if not any(task.instances for task in config.tasks):
            yield _EPISODE_CONTROL, "your own loop starts and ends the episodes"


def _image_rules(config: Config, spaces: Spaces) -> Iterator[Rule]:
    if any(task.images for task in spaces.own or [spaces]):
        return
    if config.network.encoder:
        yield ["policy.image_size", "network.encoder_kwargs", "network.encoder"], "no observation is an image"
    else:
        yield ["policy.image_size", "network.encoder_kwargs"], "'network.encoder' is null"


def _own_network_rules(config: Config, chosen: Collection[str]) -> Iterator[Rule]:
    """Yield the settings that a user's network ignores, because its `takes_settings` does not name them.

    The network is imported only if the user has set such a setting.
    """
    families = _network_families(config)
    names = [name for name in ("hidden", "critic_hidden", "layer_norm") if f"network.{name}" in chosen]
    if not (names and any(plugins.is_own("network", family) for family in families)):
        return
    with suppress(InputError):  # if the network cannot be imported, the run reports that later
        actor_takes, critics_take = (
            getattr(plugins.resolve("network", family), "takes_settings", ()) for family in families
        )
        taken = {*actor_takes, *critics_take}
        if "hidden" in critics_take:
            taken.add("critic_hidden")
        yield _keys_in("network", set(names) - taken), "it is not in your network's `takes_settings`"


def _network_families(config: Config) -> tuple[str, str]:
    """Return the actor's family and the critics' family."""
    return config.network.family, config.network.critic_family or config.network.family


def _all_keys_in(name: str) -> list[str]:
    return [key for key in keys.TYPES if key.startswith(f"{name}.")]


def _keys_in(section: str, names: Iterable[str]) -> list[str]:
    return [f"{section}.{name}" for name in names]
