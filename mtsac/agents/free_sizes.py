"""Says which of a task's sizes a compiled update can leave free, so that it also serves tasks of other sizes."""

import math

from msgspec.structs import replace

from mtsac.records.spec import PolicySpec
from mtsac.settings.schema import Config

_PERCEPTRONS = "mlp", "multihead"
# Loops over an unknown number of actions are slower. Beside narrower critics, they would cost up to a fifth of a round.
_WIDE_ENOUGH = 128


def free_sizes(config: Config, spec: PolicySpec) -> list[tuple[int, PolicySpec]]:
    """Return the widths of the observations and of the actions, each with a spec in which that width is larger by 1.

    Return neither if the update is particular to its tasks anyway, or does more than arithmetic on those widths.
    """
    spaces, network = spec.spaces, spec.network
    is_plain_task = not (spaces.own or spaces.action_structure or spaces.observation_bytes or spec.layout.by_keys)
    is_plain_network = {network.family, network.critic_family or network.family}.issubset(_PERCEPTRONS)
    if not (
        is_plain_task and is_plain_network and spec.acting.features == "raw" and config.sac.gradient_rule == "mean"
    ):
        return []
    observations, actions = math.prod(spaces.observation_shape), spec.action_size
    more_observations = replace(spaces, observation_shape=(observations + 1,), structure=None)
    free = [(observations, replace(spec, spaces=more_observations))]
    if max(network.critic_hidden or network.hidden) >= _WIDE_ENOUGH:
        more = replace(spaces, choices=actions + 1) if spaces.choices else replace(spaces, action_shape=(actions + 1,))
        free.append((actions, replace(spec, spaces=more)))
    return free
