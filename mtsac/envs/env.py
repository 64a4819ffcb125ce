"""The interface that rollouts step."""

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
    """Its wrappers from the outside in, and then the task itself."""
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        yield env
        env = env.env
    yield env


def close_quietly(env: Any) -> None:
    with suppress(Exception):  # the others still have to be closed
        env.close()


class Step(NamedTuple):
    observation: NDArray[Any]
    reward: float
    terminated: bool = False
    truncated: bool = False
    success: bool | None = None  # None: the task reports none
    steps: int = 1  # simulator steps taken
    info: Mapping[str, Any] = {}  # of the last of them
    executed: Any = None  # where somebody took over: the action that was executed at each of the steps


class Camera(NamedTuple):
    """How a video is taken. None leaves it to the task."""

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
    reports_success: bool  # known without stepping
    pays_at_decisions: bool  # a held action is paid as if each of its steps had the reward of the last
    steps_per_frame: int  # in a video

    def reset(self, start: Start) -> NDArray[Any]: ...

    def step(self, action: Any, repeat: int = 1, look: bool = True) -> Step:
        """Hold `action` for `repeat` simulator steps, or to the episode's end. The reward is a per-step one.

        If nobody is going to `look` at the observation, its images may be those from before.
        """

    def render(self) -> NDArray[Any]: ...

    def close(self) -> None: ...
