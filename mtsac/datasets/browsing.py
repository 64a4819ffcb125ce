"""Lists the episodes under a path for a person, and drops or relabels those of a run."""

import logging
import math
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from mtsac.datasets.edits import NO_EDIT, Edit, changing_edits, flag_rewards, read_edits
from mtsac.datasets.readers import Dataset, number_episodes, require_datasets
from mtsac.datasets.run_episodes import read_unedited
from mtsac.datasets.stored import DamagedEpisode, StoredEpisode
from mtsac.errors import InputError
from mtsac.records.episode import Episode
from mtsac.records.experience import READERS_INFO_KEYS, Recording
from mtsac.score_text import counted

log = logging.getLogger(__name__)

Row = dict[str, Any]


class Browser:
    """The episodes of a dataset, a run or a folder of datasets, by the indices that `exclude` uses too."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._found = number_episodes(require_datasets(path.expanduser()), partial=True)
        self._edits_in = cache(read_edits)

    def __len__(self) -> int:
        return len(self._found)

    def stored(self, index: int) -> StoredEpisode:
        """Return the episode with this index, and refuse an index that no episode has."""
        if not 0 <= index < len(self):
            raise InputError(
                f"{self._path} has {counted(len(self), 'episode')}, counted from 0, so it has no episode {index}."
            )
        return self._found[index][1]

    def row(self, index: int) -> Row:
        """Describe an episode without decoding its images. If it cannot be read, warn, and describe what is known."""
        dataset, stored = self._found[index]
        edit = self._edits_in(dataset.path).get(stored.id, NO_EDIT) if dataset.kind == "run" else NO_EDIT
        row: Row = {"index": index, "task": stored.task, "steps": stored.steps}
        row |= dict.fromkeys(("expert_steps", "return", "success"))
        row |= {"dropped": edit.dropped, "relabelled": edit.success is not None, "damaged": False, "info": {}}
        try:
            episode = edit.apply(read_unedited(stored)).episode if dataset.kind == "run" else stored.load(images=False)
        except InputError as error:
            log.warning(str(error))
            return row | {"damaged": True}
        return row | _facts_of(episode)

    def edit(self, drop: Collection[int], keep: Collection[int], labels: Mapping[int, bool | None]) -> None:
        """Drop, keep and relabel a run's episodes. A label of None brings back the stored label.

        All of the request is checked before anything is changed.
        """
        if both := set(drop) & set(keep):
            raise InputError(f"episode {min(both)} is given to both --drop and --keep. Choose one.")
        indices = sorted({*drop, *keep, *labels})
        for index in indices:
            self.stored(index)
            if self._found[index][0].kind != "run":
                raise InputError(self._why_not_editable(drop, labels))
        relabelled = {index: self._relabelled(index, success, drop) for index, success in labels.items()}
        for dataset in dict.fromkeys(self._found[index][0] for index in indices):
            with changing_edits(dataset.path) as edits:
                for index in (index for index in indices if self._found[index][0] == dataset):
                    episode_id = self.stored(index).id
                    earlier = edits.get(episode_id, NO_EDIT)
                    dropped = index in drop or (earlier.dropped and index not in keep)
                    edits[episode_id] = replace(relabelled.get(index, earlier), dropped=dropped)
        self._edits_in.cache_clear()

    def _relabelled(self, index: int, success: bool | None, drop: Collection[int]) -> Edit:
        """Return the edit that gives an episode this label. The episodes in `drop` are about to be dropped."""
        if success is None:
            return NO_EDIT
        dataset, stored = self._found[index]
        recording = read_unedited(stored)
        if success == recording.success:
            return NO_EDIT
        # Rewards that are all 0 fit any sparse reward, so then the task's other episodes have to say what it pays.
        pays_the_flag = _pays_the_flag(recording) and (recording.success or self._all_pay_the_flag(dataset, drop))
        if not pays_the_flag:
            log.info(f"episode {index} keeps its rewards, since its task pays something other than 1 for a success")
        return Edit(success=success, pays_the_flag=pays_the_flag)

    def _all_pay_the_flag(self, dataset: Dataset, drop: Collection[int]) -> bool:
        for of_dataset, stored in self._found:
            if of_dataset != dataset or stored.dropped or stored.index in drop:
                continue
            try:
                if not _pays_the_flag(read_unedited(stored)):
                    return False
            except DamagedEpisode:  # it says nothing either way
                continue
        return True

    def _why_not_editable(self, drop: Collection[int], labels: Mapping[int, bool | None]) -> str:
        start = f"{self._path} is not a run's own episodes, and mtsac changes no other dataset."
        ways = []
        if drop or not labels:
            entry = f"{{path: {self._path}, exclude: {sorted(drop)}}}"
            ways.append(f"To leave episodes out, list them in its entry under 'demonstrations': {entry}.")
        if labels:
            ways.append(
                f"To relabel episodes, give its entry under 'demonstrations' a hook, as in {{path: {self._path}, "
                "map: MODULE:FUNCTION}, whose function returns episode.replace(success=...)."
            )
        return " ".join([start, *ways])


def _pays_the_flag(recording: Recording) -> bool:
    return np.array_equal(recording.rewards, flag_rewards(len(recording.rewards), recording.success))


def _facts_of(episode: Episode) -> Row:
    total = float(np.sum(episode.rewards, dtype=float))
    return {
        "expert_steps": int(episode.expert.sum()),
        "return": total if episode.info.get("has_rewards", True) and math.isfinite(total) else None,
        "success": episode.success,
        "info": {key: value for key, value in episode.info.items() if key not in READERS_INFO_KEYS},
    }
