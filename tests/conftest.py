import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")

os.environ["MECHLIB_PROGRESS"] = "0"
os.environ.pop("MECHLIB_PRESET", None)
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MECHLIB_DATA", str(Path(__file__).parents[2] / "shared" / "data"))


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    """No test, nor any process that it starts, reads or writes the user's runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MECHLIB_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
