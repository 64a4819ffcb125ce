"""What every format's reader gives: a list of stored episodes, each of which can be loaded on its own."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mtsac.datasets.columns import Columns, Contents, FileEpisode, Keys, Observed, name_observations, read_episode
from mtsac.errors import NOT_FAULTS, InputError, MtsacError, first_line
from mtsac.records.episode import Episode


class DamagedEpisode(InputError):
    """One episode's file in a run folder is damaged. The run's other episodes can still be read."""


@dataclass(frozen=True, kw_only=True)
class StoredEpisode:
    """An episode in a dataset. Its fields are known without reading an observation or decoding a video."""

    index: int = 0  # counted from 0 over all datasets under the path that was opened
    id: str  # what its dataset calls it
    where: str  # its file and its place in that file, for messages
    task: str = ""  # the dataset's own name for the episode's task, or else the dataset's name
    states_task: bool = False  # `task` is stated by the file, and is not merely the name of a file or a folder
    subsets: tuple[str, ...] = ()  # the named subsets that it belongs to, such as robomimic's masks
    rows: int  # the number of actions in the file
    fps: float | None = None  # steps a second
    observed: Observed = "before"  # whether the format stores each row's observation from before or after its action
    success: bool | None = None  # a label for the whole episode, which the format keeps beside the columns
    recorded_by_mtsac: bool = False  # a run or `mtsac record` wrote it, so its rows are known to mean what they say
    arrival: int | None = None  # in a run folder: its place among the episodes of all tasks
    dropped: bool = False  # the user has dropped it from its run. It keeps its index.
    open: Callable[[], AbstractContextManager[Contents]]

    @property
    def steps(self) -> int:
        """The number of steps. An action without the observation before it is not a step."""
        return self.rows - (self.observed == "after")

    def load(self, images: bool = True) -> Episode:
        """Read the episode. Without `images`, the cameras' keys are left out of its observations."""

        def choose(columns: Columns) -> Keys:
            named = name_observations(columns).items()
            return {name: keys for name, keys in named if images or not columns[keys[0]].is_image}

        return self.read(choose).episode

    def read(
        self, choose: Callable[[Columns], Keys], roles: Keys | None = None, observed: Observed | None = None
    ) -> FileEpisode:
        """Read the episode with the observation keys that `choose` picks. `roles` and `observed` are the user's."""
        with reading(self.where), self.open() as contents:
            observations = choose(contents.columns)
            if self.fps:
                contents = contents._replace(info={**contents.info, "fps": self.fps})
            return read_episode(contents, self.task, observations, roles, observed or self.observed, self.success)


class Listing(NamedTuple):
    """The episodes of one dataset."""

    format: str
    episodes: list[StoredEpisode]
    missing: str | None = None  # says what the dataset lacks of the episodes or steps that it counts


@contextmanager
def reading(where: object) -> Iterator[None]:
    """Turn whatever goes wrong with a file into an InputError that names the file."""
    try:
        yield
    except (MtsacError, MemoryError, *NOT_FAULTS):
        raise
    except Exception as error:  # a damaged file can surface as nearly anything in these formats' libraries
        cause = str(error) if type(error) is ValueError else f"cannot read it ({first_line(error)})"
        raise InputError(f"{where}: {cause}.") from None


def describe_missing(found: int, counted: Any, what: str, counter: str) -> str | None:
    """Say how many of the episodes or steps that a file counts are there. Return None if all of them are."""
    if counted is not None and not str(counted).removesuffix(".0").isdigit():
        raise ValueError(f"{counter} gives {counted!r} as the number of {what}")
    if counted is None or found >= int(counted):
        return None
    return f"it has only {found:,} of the {int(counted):,} {what} that {counter} counts"


def success_label(facts: Mapping[str, Any]) -> bool | None:
    """Read the success of a whole episode from its attributes, or from its row in a dataset's index."""
    labels = {"true": True, "1": True, "1.0": True, "success": True}
    labels |= {"false": False, "0": False, "0.0": False, "failure": False}
    for key in ("success", "is_success", "episode_success", "successful"):
        if (value := facts.get(key)) is not None:
            if (word := as_text(value).strip("[] ").lower()) not in labels:
                raise ValueError(f"an episode's '{key}' is {as_text(value)[:40]!r}, and must be true or false")
            return labels[word]
    return None


def as_text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def visible_files(folder: Path, pattern: str = "*") -> list[Path]:
    """List the matches in natural order, without hidden ones such as the `._` files that macOS adds to an archive."""
    found = folder.glob(pattern)
    visible = (path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts))
    return sorted(visible, key=lambda path: natural_order(path.as_posix()))


def natural_order(name: str) -> str:
    """Return a sort key under which demo_2 comes before demo_10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return dict(json.loads(path.read_bytes()))
