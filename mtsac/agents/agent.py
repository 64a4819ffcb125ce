"""An off-policy algorithm: the networks that it trains, and one round of updates."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from torch import nn

from mtsac.engine.part import Part, optional
from mtsac.records.spec import Head
from mtsac.replay.batches import Batch
from mtsac.spaces.layout import ObservationLayout

if TYPE_CHECKING:
    from mtsac.agents.round import Round
    from mtsac.agents.sac import Objective
    from mtsac.agents.update import Weights


class Trained(NamedTuple):
    """A network that an agent trains."""

    rate: float
    build: Callable[[], nn.Module] | None = None  # for "actor" and "critics", the default is the config's network
    members: int | None = None  # of an ensemble, whose outputs are stacked
    target: bool = False  # it has a slow copy
    plain: bool = False  # it has Adam at a constant rate, and no clipping, whatever the settings say
    trained_with: str | None = None  # the network whose steps train this one too, along the same loss


class Agent(Part):
    """The network named "actor" is the policy: workers get it, and checkpoints hold it."""

    features: int
    actions: int
    seen: dict[str, int]  # the widths of `nets.seen_by("actor", ...)` and of `nets.seen_by("critics", ...)`
    layout: ObservationLayout
    objective: "Objective"  # an instance of `losses`, or of the subclass that `sac.objective` names
    losses: "ClassVar[type[Objective]]"
    head: ClassVar[Head] = "tanh_gaussian"
    defaults: ClassVar[dict[str, Any]] = {}  # settings by dotted key, over the recipe of the tasks
    hooks = "networks", "round", "between_rounds", "losses", "head", "defaults"

    def networks(self) -> dict[str, Trained]:
        raise NotImplementedError(f"{type(self).__name__} must define networks()")

    def round(self, nets: "Round", rows: Batch) -> None:
        """`rows` holds `sac.actor_every` batches, end to end. This is what is compiled."""
        raise NotImplementedError(f"{type(self).__name__} must define round(nets, rows)")

    @optional
    def between_rounds(self, nets: "Weights", updates: int) -> None:
        """Plain Python, after each round. `updates` counts the critics' so far."""
