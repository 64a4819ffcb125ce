"""Weights that the actor and the critics train together, such as PaCo's task vectors.

A network's class names them in `shared_with_critics`. Between rounds, the actor holds their true values. A round starts
by copying these to the critics. Each network then steps its own copy, and the round ends by adding the steps up.
"""

from typing import Any

import torch
from torch import Tensor

from mtsac.agents.network_set import NetworkSet
from mtsac.agents.round import Round
from mtsac.engine.plug_in import State


def copy_to_critics(network_set: NetworkSet, state: State) -> State:
    """Return the state with the actor's shared weights written into each critic."""
    if not network_set.critic:
        return state
    actor_tensors = network_set.actor.named(state["actor.weights"])
    shared = {name: actor_tensors[name] for name in _shared_by_both(network_set)}
    return state | {"critics.weights": network_set.critic.replaced(state["critics.weights"], shared)}


def merge_into_actor(nets: Round, before: State) -> Tensor:
    """Return the actor's weights, with the critics' mean step since `before` added to the shared weights.

    The actor's class may then change the shared weights in `revise_shared`. A frozen actor stays as it is.
    """
    actor, critic = nets.network_set.actor, nets.network_set.critic
    module: Any = actor.module
    weights = nets.state["actor.weights"]
    names = getattr(module, "shared_with_critics", ())
    if not (critic and names):
        return weights
    actor_tensors = actor.named(weights)
    critic_steps = critic.named(nets.state["critics.weights"] - before["critics.weights"])
    in_critics = _shared_by_both(nets.network_set)
    shared = {name: actor_tensors[name] + (critic_steps[name].mean(0) if name in in_critics else 0) for name in names}
    if nets.admitted is not None and hasattr(module, "revise_shared"):
        shared |= module.revise_shared(dict(shared), nets.admitted)
    return torch.where(nets.inputs["actor.rate"] > 0, actor.replaced(weights, shared), weights)


def _shared_by_both(network_set: NetworkSet) -> set[str]:
    """Return the names that both classes declare. The critics may be of another family than the actor."""
    modules = (network_set.networks[name].flat.module for name in ("actor", "critics"))
    return set.intersection(*(set(getattr(module, "shared_with_critics", ())) for module in modules))
