"""Checks a new run's overrides against what its recipe has chosen.

An override never switches off a choice of the recipe, because two arms of a sweep would then differ in two things.
An override that cannot work with the recipe is refused, and the message names the other setting to change.
"""

import logging
from collections.abc import Collection, Mapping

from mtsac.config.computed import episodes_outlast_horizon
from mtsac.envs.probe import TaskTraits
from mtsac.errors import InputError
from mtsac.extensions import plugins
from mtsac.settings import keys
from mtsac.settings.schema import Config

log = logging.getLogger(__name__)

_CRITICS = "the categorical critics that the recipe gives these tasks"
_REMEDY = "Set 'sac.objective: sac' too, in every run that you compare with this one."


def check_overrides(config: Config, stated: Collection[str], traits: Mapping[str, TaskTraits]) -> None:
    """Refuse an override that the recipe would cancel. `stated` holds the keys that the user has written."""
    sac = config.sac
    recipe_normalizes = sac.normalize_returns and not sac.normalize_rewards and "sac.normalize_returns" not in stated
    if recipe_normalizes and "sac.reward_scale" in stated and sac.reward_scale != 1:
        raise InputError(
            "'sac.reward_scale' cannot set the rewards' units, since the recipe normalises returns. Set "
            "'sac.normalize_returns: false' to scale the task's own rewards, or true to scale the normalised ones."
        )
    if sac.objective == "categorical" and "sac.objective" not in stated:
        _check_categorical_critics(config, traits)


def _check_categorical_critics(config: Config, traits: Mapping[str, TaskTraits]) -> None:
    """Refuse a setting that categorical critics ignore or cannot work with. Warn if their values may be clipped."""
    sac = config.sac
    if sac.critic_loss != "mse":
        raise InputError(f"'sac.critic_loss' has no effect, since {_CRITICS} have a loss of their own. {_REMEDY}")
    losses = plugins.declared(config.algorithm, "losses", None)
    if losses and not issubclass(plugins.resolve("objective", "categorical"), losses):
        raise InputError(f"the algorithm '{config.algorithm}' has its own losses, and cannot use {_CRITICS}. {_REMEDY}")
    if "limit" in sac.objective_kwargs:  # the user has chosen the range of the critics' values
        return
    enlarges_values = {
        "sac.normalize_returns": not sac.normalize_returns,
        "sac.normalize_rewards": sac.normalize_rewards,
        "sac.reward_scale": sac.reward_scale > 1,
    }
    for key, enlarges in enlarges_values.items():
        if enlarges:
            raise InputError(f"'{key}' lets values grow beyond the range of {_CRITICS}. {_REMEDY}")
    if not episodes_outlast_horizon(keys.flatten(config), traits):
        log.warning(
            f"'sac.discount' looks beyond the end of an episode, so values may be clipped by {_CRITICS}. "
            "'sac.objective_kwargs.limit' widens their range, and 'sac.objective: sac' has no limit."
        )
