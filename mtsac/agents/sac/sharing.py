"""Weights that the actor and the critics have in common, which a network names in `shared_with_critics`."""

from typing import Any

from torch import Tensor

from mtsac.agents.sac.flat import FlatNetwork
from mtsac.agents.sac.gradient_rule import shaped


class Sharing:
    """Within a round each network steps its own copy. Between rounds, the actor's is the one that counts."""

    def __init__(self, actor: FlatNetwork, critic: FlatNetwork) -> None:
        self._actor, self._critic = actor, critic
        self._module: Any = actor.module
        self.names: tuple[str, ...] = getattr(actor.module, "shared_with_critics", ())
        self._common = [name for name in self.names if name in getattr(critic.module, "shared_with_critics", ())]

    def hand_out(self, actor: Tensor, critics: Tensor) -> Tensor:
        """The critics' weights, with the actor's copies in them."""
        return self._critic.replaced(critics, {name: self._actor.named(actor)[name] for name in self._common})

    def gather(self, actor: Tensor, critic_steps: Tensor, admitted: Tensor | None) -> Tensor:
        """The actor's weights, with the critics' mean step added to those in common, as the network revises them."""
        own, steps = self._actor.named(actor), self._critic.named(critic_steps.mean(0))
        shared = {name: own[name] + (steps[name] if name in self._common else 0) for name in self.names}
        if admitted is not None and hasattr(self._module, "revise_shared"):
            shared |= self._module.revise_shared(dict(shared), admitted)
        return self._actor.replaced(actor, shared)

    def admit(self, losses: Tensor, so_far: Tensor | None) -> Tensor | None:
        """Which tasks take part, given their mean critic losses. None if the network leaves none out."""
        if not hasattr(self._module, "admit_tasks"):
            return None
        admitted = shaped(
            self._module.admit_tasks(losses), losses.shape, "admit_tasks", "true or false for each task"
        ).bool()
        return admitted if so_far is None else admitted & so_far
