"""Keeps the launched workers alive: one that dies or hangs is replaced, with back-off."""

import itertools
import logging
from dataclasses import dataclass

from mtsac.errors import RunError
from mtsac.records.experience import Role
from mtsac.workers.launchers import Exit, Handle, Launcher
from mtsac.workers.roster import Roster

log = logging.getLogger(__name__)

START_SECONDS = 120.0  # to join, on top of the timeout
PLACE_SECONDS = 60.0  # between reminders that a worker has no CPU yet
MAX_FRUITLESS_STARTS = 4
MAX_BACKOFF_SECONDS = 15.0


@dataclass
class _Post:
    role: Role
    timeout: float
    name: str = ""
    handle: Handle | None = None
    since: float = 0.0  # when it started, or when it may start
    restarts: int = 0  # since it last delivered anything
    failures: int = 0  # those of them that were its own fault


class Supervisor:
    def __init__(self, launcher: Launcher, timeout: float) -> None:
        self.replaced = 0
        self._launcher, self._timeout = launcher, timeout
        self._posts: list[_Post] = []
        self._now = 0.0  # as of the last check
        self._numbers = itertools.count(1)

    def add(self, role: Role, count: int) -> None:
        for _ in range(count):
            self._posts.append(_Post(role, self._timeout))
            self._start(self._posts[-1], self._now)

    def remove(self, role: Role, roster: Roster) -> None:
        leaving = [post for post in self._posts if post.role == role]
        _ask_to_end(leaving)
        for post in leaving:
            self._stop(post, roster)
            self._posts.remove(post)

    def check(self, roster: Roster) -> None:
        self._now = now = roster.now
        for post in list(self._posts):
            if post.handle is None:
                if now >= post.since:
                    self._start(post, now)
                continue
            member = roster.get(post.name)
            if member and member.results:
                post.restarts = post.failures = 0
            silence = now - (member.heard if member else post.since + START_SECONDS)
            if ended := post.handle.poll():
                self._replace(post, ended, roster)
            elif not post.handle.placed:
                self._await_place(post, now)
            elif silence > post.timeout:
                if post.failures:
                    post.timeout *= 2  # a second one in a row may only be slow
                self._replace(post, Exit(f"made no progress for {silence:.0f} s", own_fault=True, silent=True), roster)

    def close(self) -> None:
        _ask_to_end(self._posts)
        for post in self._posts:
            if post.handle:
                post.handle.end()
        self._launcher.close()

    def _await_place(self, post: _Post, now: float) -> None:
        if now - post.since > PLACE_SECONDS:
            log.warning(f"worker {post.name} is waiting for a free CPU in the cluster")
            post.since = now

    def _start(self, post: _Post, now: float) -> None:
        post.name = f"{post.role}-{next(self._numbers)}"
        post.handle, post.since = self._launcher.start(post.role, post.name), now

    def _stop(self, post: _Post, roster: Roster) -> None:
        if post.handle:
            post.handle.end()
        post.handle = None
        roster.forget(post.name)

    def _replace(self, post: _Post, ended: Exit, roster: Roster) -> None:
        self._stop(post, roster)
        if ended.refused:  # so would the next be
            self._posts.remove(post)
            if not any(other.role == post.role for other in self._posts):
                raise RunError(f"worker {post.name} could not take part. Its output, above, says why.")
            log.warning(f"worker {post.name} could not take part, and the run goes on without it")
            return
        post.failures += ended.own_fault
        if post.failures >= MAX_FRUITLESS_STARTS:
            streak = f"the last of {post.failures} in a row that delivered nothing"
            advice = "If it is only slow, raise 'workers.timeout_seconds'." if ended.silent else "Its output is above."
            raise RunError(f"worker {post.name} {ended.cause}, {streak}. {advice}")
        delay = min(0.5 * 2 ** min(post.restarts, 10), MAX_BACKOFF_SECONDS)
        log.warning(f"worker {post.name} {ended.cause}. Another starts in {delay:g} s.")
        post.since = roster.now + delay
        post.restarts += 1
        self.replaced += 1


def _ask_to_end(posts: list[_Post]) -> None:
    """All at once, so that they close their tasks side by side."""
    for post in posts:
        if post.handle:
            post.handle.ask_to_end()
