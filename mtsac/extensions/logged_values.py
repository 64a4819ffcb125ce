"""Values that parts log from inside an update."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_values: ContextVar[dict[str, Any] | None] = ContextVar("logged values", default=None)


def log(key: str, value: Any) -> None:
    """Send the mean of `value` to the run's metrics. Outside SAC's update, as when acting, it does nothing."""
    if (values := _values.get()) is not None:
        values[key] = value


@contextmanager
def recording() -> Iterator[dict[str, Any]]:
    values: dict[str, Any] = {}
    token = _values.set(values)
    try:
        yield values
    finally:
        _values.reset(token)
