import logging
import os

import hypothesis
import pytest

from mtsac.cli import common

common.use_one_thread()
pytest.register_assert_rewrite("helpers", "simulation")
hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache_and_state(tmp_path_factory):
    os.environ["MTSAC_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def lab(tmp_path, caplog):
    from helpers import Lab

    caplog.set_level(logging.INFO, "mtsac")
    lab = Lab(tmp_path)
    yield lab
    lab.close()
