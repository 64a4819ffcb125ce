"""The clients through which your own loop joins a run.

Use `CollectorClient` if your loop steps a robot, a game or a plant. Use `GradientClient` if it computes A3C's
gradients.
"""

import atexit
import itertools
import logging
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NoReturn

from collectors.external.episode import LiveEpisode
from collectors.external.link import Link
from mtsac.acting.policy import Policy
from mtsac.errors import InputError
from mtsac.policy_files import load_version
from mtsac.records.experience import Gradients, StepCount
from mtsac.score_text import counted
from mtsac.settings.schema import Config
from mtsac.wire.client import Client
from mtsac.wire.messages import Act, Poll, Rejoin, Stop, Wait, Work

log = logging.getLogger(__name__)

_SECONDS_AFTER_CTRL_C = 5.0  # how long `close` waits for deliveries after Ctrl-C


class CollectorClient:
    """Hands your loop episodes to play, and sends the finished episodes to the trainer in the background.

    `run` is a run folder or its connection.json. `tasks` limits the client to some of the run's external tasks. With
    `trust_imports`, the client may import the modules that another user's trainer names.
    """

    def __init__(
        self, run: str | os.PathLike[str], tasks: Sequence[str] | None = None, *, trust_imports: bool = False
    ) -> None:
        self._link = Link(Path(run), [tasks] if isinstance(tasks, str) else tasks, trust_imports)
        self._link.start()
        atexit.register(self.close)

    def episodes(self, demonstrations: int = 0) -> Iterator[LiveEpisode]:
        """Yield episodes until the run is over. The first `demonstrations` episodes do not wait for a policy."""
        dispatcher = self._link.dispatcher
        for count in itertools.count():
            if (assignment := dispatcher.assign(demonstration=count < demonstrations)) is None:
                return
            # This generator must keep no reference to the episode while it is suspended. Then an episode that the
            # user's loop drops is freed at once, which tells the dispatcher that the episode will never end.
            given = [LiveEpisode(self._link.config, assignment, dispatcher.outbox.folder, dispatcher.hand_in)]
            del assignment
            yield given.pop()

    def leave(self) -> None:
        """Make `episodes` end. Any thread may call this."""
        self._link.dispatcher.leave()

    def close(self, longest_wait: float = math.inf) -> None:
        """Deliver the episodes that have ended. Wait while the link makes progress, up to `longest_wait` seconds."""
        atexit.unregister(self.close)
        if left := self._link.close(longest_wait):
            folder = self._link.dispatcher.outbox.folder
            log.warning(f"{folder} keeps {counted(left, 'episode')} until the run and its loop are next started")

    def __enter__(self) -> "CollectorClient":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(_SECONDS_AFTER_CTRL_C if kind is KeyboardInterrupt else math.inf)


class GradientClient:
    """Lets your loop pull a live A3C run's weights into `policy`, and push gradients back.

    Only `pull` and `push` talk to the trainer, and only they change `policy`. With `sync="push"`, each push also loads
    the newest weights. With `sync="manual"`, only `pull` loads them.
    """

    policy: Policy
    config: Config

    def __init__(
        self, run_dir: str | os.PathLike[str], sync: Literal["push", "manual"] = "push", *, trust_imports: bool = False
    ) -> None:
        if sync not in ("push", "manual"):
            raise InputError(f"sync must be 'push' or 'manual', not {sync!r}.")
        self.finished = False
        self._client = Client(Path(run_dir), "gradients", trusted=trust_imports)
        self._sync = sync
        self._work: Act | None = None

    def __getattr__(self, name: str) -> NoReturn:
        advice = ". Call pull() first" if name in ("policy", "config") else ""
        raise AttributeError(f"this GradientClient has no '{name}'{advice}.")

    def pull(self) -> int | None:
        """Load the newest weights and return their version, or None once the run is over."""
        if not self.finished:
            self._await_work(self._client.ask(Poll()) if self._work else Rejoin(), load_weights=True)
        return None if self.finished else self.policy.version

    def push(self, steps: int, task: str | None = None) -> None:
        """Send and clear the gradient that `backward` left in `policy.model`. It came from `steps` steps of `task`."""
        if self.finished:
            return
        if self._work is None:
            raise InputError("call pull() before push().")
        step_count = StepCount(0 if task is None else self.policy.task_index(task), steps)
        from mtsac.agents.a3c.loss import take_gradient  # loads torch, which a CollectorClient does without

        gradient = take_gradient(self.policy.model)
        message = Gradients(
            version=self.policy.version, ticket=self._work.ticket, step_counts=(step_count,), gradient=gradient
        )
        self._await_work(self._client.ask(message), load_weights=self._sync == "push")

    def close(self) -> None:
        self._client.close()

    def __enter__(self) -> "GradientClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _await_work(self, work: Work, load_weights: bool) -> None:
        """Ask again, and join again if need be, until the trainer gives out work or ends the run."""
        while isinstance(work, Wait | Rejoin):
            work = self._client.ask(Poll()) if isinstance(work, Wait) or self._client.join() else Stop()
        if not isinstance(work, Act) or self._client.config is None:
            self.finished = True
            return
        if load_weights:
            held = self.policy if self._work else None
            self.policy = load_version(held, self._client.snapshot, self._client.config, self._client.folder)
        self._work = work
        self.config = self._client.config
