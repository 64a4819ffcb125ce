"""Runs the real trainer and real workers in one process, on a fake clock, under the control of a script.

A script is a generator. The run goes on until the condition that the script has yielded is true, and then the script
continues. When the script ends, the run is left to finish, unless the script has called `stop`.
"""

import os
import signal
from contextlib import closing, contextmanager

import mtsac
from collectors.inline import InlineWorkers
from helpers import toy_config
from mtsac.service.start import Setup, start
from mtsac.workers.pool import WorkerPool

LONGEST_SECONDS = 300


class Simulation(InlineWorkers):
    """Inline workers that the trainer treats as separate processes, which can be slow or frozen."""

    def __init__(self, config, folder):
        super().__init__(config, folder)
        self.seconds = 0.0
        self.frozen = set()  # the names of the workers that do not run
        self.work_seconds = {}  # by worker: how long each piece of its work takes
        self.script = iter(())
        self.awaited = lambda: True
        self._due = {}

    def now(self):
        self.seconds += 0.001
        return self.seconds

    @contextmanager
    def pool(self, config, folder):
        with closing(self):
            yield WorkerPool(self, self.start, config.workers.collectors)

    def start(self, role, count):
        for index in range(count):
            self.add(f"{role}-{index}", role)

    def send(self, route, answer):
        super().send(route, answer)
        self._due[route.decode()] = self.seconds + self.work_seconds.get(route.decode(), 0)

    def wait(self, seconds):
        assert self.seconds < LONGEST_SECONDS, "the script is stuck"
        while self.awaited and self.awaited():
            self.awaited = next(self.script, None)
        ready = [name for name in self.answers if name not in self.frozen and self._due[name] <= self.seconds]
        if seconds and not self.requests:
            self.seconds += 0.01 if ready else 0.25
            for name in ready:
                self.run_worker(name)
        return bool(self.requests)

    def after(self, seconds):
        """Return a condition that becomes true this many seconds from now."""
        due = self.seconds + seconds
        return lambda: self.seconds >= due

    def work_of(self, name):
        """Return the work that a worker has been given and has not done yet."""
        return self.answers[name].work if name in self.answers else None

    def stop(self, number=signal.SIGTERM):
        os.kill(os.getpid(), number)


def simulate(lab, settings=None, script=None):
    """Return the run's result, or the `Interrupted` that ended it."""
    config = toy_config(settings)
    world = Simulation(config, lab.run)
    if script:
        world.script = script(world)
    try:
        outcome = start(config, lab.run, Setup(world.pool, world.now, began=0.0))
    except mtsac.Interrupted as interruption:
        outcome = interruption
    assert world.awaited is None, "the run ended before its script"
    return outcome
