"""Time of one decision of mt10.yaml's policy on one core: features, network and bounds, over its four held steps."""

import argparse
from typing import Any
from unittest import mock

import numpy as np

import mtsac
from benchmarks import measuring
from benchmarks.measuring import Contender
from mtsac.acting.model import Model
from mtsac.acting.policy import Policy
from mtsac.agents.learner import policy_spec
from mtsac.config.settling import settle
from mtsac.records.snapshot import take_snapshot
from mtsac.records.spec import PolicySpec

DECISIONS = 1000


@measuring.on_core(0)
def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    spec = policy_spec(*settle(mtsac.load_config("mt10.yaml"))[:2])
    contenders = {"numpy": _deciding(spec)}
    with mock.patch("mtsac.acting.in_numpy.actor", return_value=None):
        contenders["torch"] = _deciding(spec)
    times = measuring.interleave(contenders, arguments.rounds)
    return {"microseconds": measuring.medians(times, 1e6), "over_torch": measuring.ratio(times, "numpy", "torch")}


def _deciding(spec: PolicySpec) -> Contender:
    policy = Policy(take_snapshot(0, spec, Model(spec).tensors()))
    observations = np.random.default_rng(0).random((DECISIONS * spec.acting.action_repeat, 39))

    def decide() -> int:
        act = policy.episode(policy.tasks[0])
        for observation in observations:
            act(observation)
        return DECISIONS

    return decide


if __name__ == "__main__":
    measuring.main(measuring.parser("acting", __doc__, rounds=9), measure)
