"""The service's own learner and collector, taking turns in one process with no wire between them."""

import time
from pathlib import Path

from collectors.chunks import Collector
from collectors.segments import GradientWorker
from collectors.worker import Job, load
from mtsac.agents.learner import make_learner, policy_spec
from mtsac.agents.sac.learner import Sac
from mtsac.config.settling import settle
from mtsac.core.experience import Experience
from mtsac.core.settings import Config
from mtsac.policy.policy import Policy
from mtsac.service.clocks import RunClock
from mtsac.service.collection.training import Training
from mtsac.store.resume import VersionNumbers
from mtsac.suites.pool import EnvPool

JOBS: dict[str, type[Job]] = {"sac": Collector, "a3c": GradientWorker}


def begin_training(config: Config, scratch: Path) -> Training:
    config, spaces, rules, _ = settle(config)
    spec, versions = policy_spec(config, spaces), VersionNumbers(lambda: scratch / "next-version")
    training = Training(
        config, spec, make_learner(config, spec), versions, RunClock(time.monotonic(), time.monotonic), rules
    )
    training.begin()
    return training


def warm_the_cache(config: Config, scratch: Path) -> Sac:
    """Return a learner of this config, once its update is compiled."""
    learner = begin_training(config, scratch).learner
    assert isinstance(learner, Sac)
    learner.engine.await_build()
    return learner


class Turns:
    def __init__(self, config: Config, scratch: Path) -> None:
        self.training = begin_training(config, scratch)
        self._job = JOBS[config.algorithm](config, EnvPool(config), lambda: None)
        self._policy: Policy | None = None

    def collect(self) -> Experience:
        self._policy = load(self._policy, self.training.recent(), self.training.config)
        experience = self._job(self.training.new_work(ahead=False), self._policy)
        assert isinstance(experience, Experience)
        return experience

    def take_one(self) -> None:
        """One chunk, and then the updates that it pays for."""
        self.training.absorb(self.collect())
        while self.training.learn():
            pass

    def finish(self) -> Policy:
        while not self.training.over:
            self.take_one()
        return Policy(self.training.publish())
