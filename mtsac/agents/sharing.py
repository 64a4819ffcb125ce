"""What PaCo asks of an update: weights that actor and critics have in common, and tasks that are left out of a round.

Within a round each network steps its own copy of the common weights. Between rounds, the actor's counts.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mtsac.engine.part import State, shaped
from mtsac.replay.batches import Batch

if TYPE_CHECKING:
    from mtsac.agents.assembly import Assembly
    from mtsac.agents.round import Loss, Round


def hand_out(assembly: "Assembly", state: State) -> State:
    """With the actor's copies in the critics' weights."""
    if not assembly.critic:
        return state
    own = assembly.actor.named(state["actor.weights"])
    common = {name: own[name] for name in _common(assembly)}
    return state | {"critics.weights": assembly.critic.replaced(state["critics.weights"], common)}


def gather(nets: "Round", first: State) -> Tensor:
    """The actor's weights, with the critics' mean step added to those in common, as the network revises them."""
    assembly, actor, module = nets.assembly, nets.state["actor.weights"], _network(nets.assembly)
    if not (assembly.critic and (names := getattr(module, "shared_with_critics", ()))):
        return actor
    own = assembly.actor.named(actor)
    steps = assembly.critic.named(nets.state["critics.weights"] - first["critics.weights"])
    shared = {name: own[name] + (steps[name].mean(0) if name in _common(assembly) else 0) for name in names}
    if nets.admitted is not None and hasattr(module, "revise_shared"):
        shared |= module.revise_shared(dict(shared), nets.admitted)
    return torch.where(nets.inputs["actor.rate"] > 0, assembly.actor.replaced(actor, shared), actor)


def admits(assembly: "Assembly") -> bool:
    return hasattr(_network(assembly), "admit_tasks")


def admit(nets: "Round", members: Tensor, batch: Batch, critic_loss: "Loss") -> Tensor:
    """Which tasks take part in the rest of the round, by the sum of their losses."""
    losses = critic_loss, nets.assembly.objective.actor_loss, getattr(nets.assembly.agent, "temperature_loss", None)
    total = (members * sum(nets.peek(loss, batch) for loss in losses if loss)).sum(1) / members.sum(1).clamp(min=1)
    admitted = shaped(_network(nets.assembly).admit_tasks(total), total.shape, "admit_tasks", "a truth for each task")
    return admitted.bool() if nets.admitted is None else admitted.bool() & nets.admitted


def _network(assembly: "Assembly") -> Any:
    return assembly.actor.module


def _common(assembly: "Assembly") -> set[str]:
    modules = (assembly.networks[name].flat.module for name in ("actor", "critics"))
    return set.intersection(*(set(getattr(module, "shared_with_critics", ())) for module in modules))
