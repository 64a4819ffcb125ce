"""Keeps the replay of external tasks in step with their stored episodes.

A resume state leaves out the rows that the stored episodes can give again, so a resumed run rebuilds those rows here.
The episodes hold the rewards that they got at the time. If an edit to a task's code has changed its rewards, the
episodes from before that edit are only imitated.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mtsac.records.experience import Recording, Trajectories
from mtsac.replay.episodes import trajectories_of
from mtsac.score_text import counted
from mtsac.service.reward_change import Sample, describe_change
from mtsac.service.training import Training

if TYPE_CHECKING:
    from mtsac.datasets.journal import Journal

log = logging.getLogger(__name__)


class StoredEpisodes:
    """Passes the journal's episodes to the learner. Each counts once against the budget, however often it is read."""

    def __init__(self, journal: "Journal", training: Training, run_folder: str) -> None:
        assert training.replay_learner  # the config's checks refuse external tasks for A3C
        self._journal = journal
        self._training = training
        self._learner = training.replay_learner
        self._config = training.config
        self._progress = training.external
        self._run_folder = run_folder
        self._samples: dict[str, list[Sample]] = defaultdict(list)  # by edited task: of episodes with trusted rewards

    def catch_up(self) -> None:
        """Rebuild the rows that the saved state lacks. Then absorb the episodes that came after it was saved."""
        progress = self._progress
        edits = self._journal.describe_edits()
        if edits.episodes:
            log.info(f"following the edits to the stored episodes: {edits.describe()}")
        # A dropped episode's rewards must not set the reward scale. It can be found anew only without demonstrations.
        rescale = progress.episode_edits not in (None, edits.labels) and not self._config.demonstrations
        progress.episode_edits = edits.labels
        for task in sorted(self._config.external):
            name = self._config.task_names[task]
            if episodes := self._rebuild(name, rescale):
                log.info(f"rebuilt the replay of '{name}' from {counted(episodes, 'stored episode')}")
        if progress.recordings and self._journal.is_empty:
            log.warning(f"{self._run_folder} has lost its stored episodes, so replay starts without them")
        saved = progress.recordings
        for recording in self._journal.since(saved):
            self.absorb(recording)
        if (later := self._journal.count - saved) > 0:
            log.info(f"added the {counted(later, 'stored episode')} that came after the last save")
        progress.recordings = self._journal.count

    def absorb(self, recording: Recording) -> None:
        """Learn from an episode that is new to the learner."""
        if self._is_outdated(recording):  # it has waited in an outbox since before its task's rewards changed
            self._add_again(recording)
            self._training.schedule_learner()
        else:
            self._training.absorb_recording(recording, self._sampled_pieces(recording))
        self._progress.recordings = self._journal.number_of(recording.id) + 1
        self._check_rewards(recording.task)

    def _rebuild(self, name: str, rescale: bool) -> int:
        """Replace the task's rows, apart from its `demonstrations`. Return how many episodes were read."""
        self._learner.forget_collected(self._config.task_names.index(name), rescale)
        self._samples[name] = []
        room = self._config.sac.replay_size * self._config.policy.action_repeat
        episodes = 0
        for recording in self._journal.before(self._progress.recordings, name, room):
            self._add_again(recording)
            episodes += 1
        self._training.schedule_learner()
        return episodes

    def _add_again(self, recording: Recording) -> None:
        has_rewards = not self._is_outdated(recording)
        if has_rewards or recording.episode.expert.any():
            for _, trajectories in self._sampled_pieces(recording):
                self._learner.refill(trajectories, has_rewards)

    def _is_outdated(self, recording: Recording) -> bool:
        first_version = self._progress.first_versions.get(recording.task, 0)
        return recording.version is not None and recording.version < first_version

    def _sampled_pieces(self, recording: Recording) -> Iterator[tuple[int, Trajectories]]:
        """Yield the episode in pieces for replay. If its task's code has been edited, also keep a sample of it."""
        is_compared = self._progress.code_edits.get(recording.task) and not self._is_outdated(recording)
        samples = []
        spec, controllers = self._training.spec, self._training.controllers
        for steps, trajectories in trajectories_of(
            recording.episode, spec, self._config.sac.discount, False, controllers
        ):
            if is_compared and recording.version is not None:
                samples.append(Sample.of_trajectory(recording.version, trajectories, recording.success))
            yield steps, trajectories
        if samples:
            self._samples[recording.task].append(Sample.join(samples))

    def _check_rewards(self, name: str) -> None:
        """Compare the rewards across each edit of the task's code, the latest edit first."""
        progress = self._progress
        edits = progress.code_edits.get(name, [])
        for edit in reversed(edits):
            before = [sample for sample in self._samples[name] if sample.version < edit]
            after = [sample for sample in self._samples[name] if sample.version >= edit]
            if change := describe_change(before, after):
                progress.first_versions[name] = edit
                progress.code_edits[name] = [later for later in edits if later > edit]
                self._rebuild(name, rescale=True)
                log.warning(
                    f"the edit to task '{name}' has changed its rewards: {change}. Its {len(before):,} earlier "
                    "episodes stay stored, but only their expert steps are used from now on, for imitation, and the "
                    "reward scale starts afresh. To give them a new reward, start a new run with "
                    f"`demonstrations: [{{path: {self._run_folder}, map: MODULE:FUNCTION}}]`."
                )
                return
