"""The base class of an off-policy algorithm."""

from typing import Any, ClassVar

from mtsac.agents.network_set import Trained, Weights
from mtsac.agents.round import Round
from mtsac.engine.plug_in import PlugIn, optional
from mtsac.records.spec import Head
from mtsac.replay.batches import Batch
from mtsac.spaces.history import InputLayout

__all__ = ["Agent", "Trained"]  # a subclass needs both


class Agent(PlugIn):
    """An off-policy algorithm: the networks that it trains, and what one round of updates does.

    The network named "actor" is the policy. Workers act with that network, and checkpoints hold it.
    """

    # These are set before `__init__` runs.
    features: int  # the width of `batch.features`
    actions: int  # the width of `batch.action`
    seen: dict[str, int]  # the widths of `nets.seen_by("actor", ...)` and of `nets.seen_by("critics", ...)`
    layout: InputLayout
    # This is set after `__init__`: an instance of `losses`, or of the subclass that `sac.objective` names.
    objective: Any

    losses: ClassVar[type[PlugIn]]  # `Objective`, which is the default, or a subclass of it
    head: ClassVar[Head] = "tanh_gaussian"  # how the actor's outputs become a continuous action
    defaults: ClassVar[dict[str, Any]] = {}  # settings by dotted key, which override the recipe
    hooks = "networks", "round", "between_rounds", "losses", "head", "defaults"

    def networks(self) -> dict[str, Trained]:
        """Describe the networks to train, by name."""
        raise NotImplementedError(f"{type(self).__name__} must define networks()")

    def round(self, nets: Round, rows: Batch) -> None:
        """Update the networks on `rows`, which holds `sac.actor_every` batches end to end. This method is compiled."""
        raise NotImplementedError(f"{type(self).__name__} must define round(nets, rows)")

    @optional
    def between_rounds(self, nets: Weights, updates: int) -> None:
        """Run plain Python after each round. `updates` is the number of critic updates so far."""
