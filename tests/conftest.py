import os
import shutil

import pytest
from hypothesis import settings

from qpipe.support.environment import turn_off_telemetry
from tests.models import make_model

turn_off_telemetry()
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_machine(tmp_path_factory):
    """One worker's benchmark does not hold up the other's tests, nor anyone's real runs."""
    os.environ["QPIPE_LOCKS"] = str(tmp_path_factory.mktemp("locks"))


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    """Every test has its own working folder and cache."""
    monkeypatch.setenv("QPIPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("QPIPE_CONFIG_DIR", raising=False)
    monkeypatch.chdir(tmp_path)
    assert os.environ["OPENVINO_TELEMETRY_OPTOUT"] == "1"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A sharded BF16 Llama with grouped heads. Shared: do not change it."""
    return make_model(tmp_path_factory.mktemp("models") / "tiny", shards=True)


@pytest.fixture
def model(tiny, tmp_path):
    """A copy of `tiny` to damage."""
    return shutil.copytree(tiny, tmp_path / "model")
