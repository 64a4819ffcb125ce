"""The real trainer and real workers in one process, on a made-up clock, driven by a script.

A script is a generator. Each condition that it yields is awaited while the run goes on. When the script ends, the
run is left to finish, unless the script has called `stop`.
"""

import os
import signal

import mtsac
from collectors.inline import InlineWorkers
from helpers import toy_config
from mtsac.service.start import Setup, start

LONGEST_SECONDS = 300


class Simulation(InlineWorkers):
    takes_turns = False

    def __init__(self, config):
        super().__init__(config)
        self.seats, self.seconds = config.workers.collectors, 0.0
        self.frozen = set()  # workers that get no turn
        self.turn_seconds = {}  # by worker: how long its answer takes
        self.script, self.awaited, self._due = iter(()), lambda: True, {}

    def now(self):
        self.seconds += 0.001
        return self.seconds

    def hire(self, role, count):
        for index in range(count):
            self.add(f"{role}-{index}", role)

    def send(self, route, answer):
        super().send(route, answer)
        self._due[route.decode()] = self.seconds + self.turn_seconds.get(route.decode(), 0)

    def wait(self, seconds):
        assert self.seconds < LONGEST_SECONDS, "the script is stuck"
        while self.awaited and self.awaited():
            self.awaited = next(self.script, None)
        ready = [name for name in self.answers if name not in self.frozen and self._due[name] <= self.seconds]
        if seconds and not self.requests:
            self.seconds += 0.01 if ready else 0.25
            for name in ready:
                self.take_turn(name)
        return bool(self.requests)

    def after(self, seconds):
        due = self.seconds + seconds
        return lambda: self.seconds >= due

    def work_of(self, name):
        return self.answers[name].work if name in self.answers else None

    def stop(self, number=signal.SIGTERM):
        os.kill(os.getpid(), number)


def simulate(lab, settings=None, script=None):
    """Return the run's result, or the `Interrupted` that ended it."""
    config = toy_config(settings)
    world = Simulation(config)
    if script:
        world.script = script(world)
    try:
        outcome = start(config, lab.run, Setup(lambda *_: world, world.now, began=0.0))
    except mtsac.Interrupted as interruption:
        outcome = interruption
    assert world.awaited is None, "the run ended before its script"
    return outcome
