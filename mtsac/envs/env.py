"""The interface of a single environment, which each suite implements. `interface.py` steps several of them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import gymnasium
from numpy.typing import NDArray

from mtsac.records.scores import Start

UNOBSERVED = "mtsac/unobserved"  # a key of `info`, in a step whose observation only repeats the one before

Environment = gymnasium.Env[Any, Any]


def layers(env: Any) -> Iterator[Any]:
    """Yield an environment's wrappers from the outside in, and then the unwrapped environment."""
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        yield env
        env = env.env
    yield env


def close_quietly(env: Any) -> None:
    with suppress(Exception):  # the others still have to be closed
        env.close()


class Step(NamedTuple):
    """What holding one action has given."""

    observation: NDArray[Any]
    reward: float  # the sum over the steps, divided by the number of steps that was asked for
    terminated: bool = False
    truncated: bool = False
    success: bool | None = None  # None: the task reports none
    steps: int = 1  # simulator steps taken
    info: Mapping[str, Any] = {}  # of the last step
    executed: Any = None  # where somebody took over: the action that was executed at each of the steps


class Camera(NamedTuple):
    """The camera of a video. A value of None leaves the choice to the task."""

    name: str | None = None
    size: tuple[int, int] | None = None  # width and height


# A task that is busy for long inside one call calls this now and then, so that its worker is not taken for hung.
HEARTBEAT: ContextVar[Callable[[], None]] = ContextVar("pulse", default=lambda: None)


def send_heartbeat() -> None:
    HEARTBEAT.get()()


@contextmanager
def heartbeats_to(heartbeat: Callable[[], None]) -> Iterator[None]:
    """Inside, each step of an environment calls `heartbeat`."""
    token = HEARTBEAT.set(heartbeat)
    try:
        yield
    finally:
        HEARTBEAT.reset(token)


class Env(Protocol):
    reports_success: bool  # it is known in advance that every step has a success flag
    pays_at_decisions: bool  # a held action is paid as if each of its steps had the reward of the last
    steps_per_frame: int  # in a video

    def reset(self, start: Start) -> NDArray[Any]: ...

    def step(self, action: Any, repeat: int = 1, look: bool = True) -> Step:
        """Hold `action` for `repeat` simulator steps, or to the episode's end.

        With `look=False` nobody will read the observation's images, so the environment need not render new ones.
        """

    def render(self) -> NDArray[Any]: ...

    def close(self) -> None: ...
