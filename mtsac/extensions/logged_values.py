"""`mtsac.log`, by which a plug-in adds values to the run's metrics from inside an update."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_values: ContextVar[dict[str, Any] | None] = ContextVar("logged values", default=None)


def log(key: str, value: Any) -> None:
    """Add the mean of `value` to the run's metrics. Do nothing outside an off-policy update, such as when acting."""
    if (values := _values.get()) is not None:
        values[key] = value


@contextmanager
def recording() -> Iterator[dict[str, Any]]:
    """Yield a dict that receives every value that is logged inside the `with` block."""
    values: dict[str, Any] = {}
    token = _values.set(values)
    try:
        yield values
    finally:
        _values.reset(token)
