import gc
import os
import shutil
from collections import Counter
from contextlib import nullcontext
from unittest.mock import patch

import pytest
from hypothesis import settings

from qpipe.checkpoint.locate import locate
from qpipe.errors import Refusal
from qpipe.support.environment import turn_off_telemetry
from tests import warm
from tests.hub import Hub
from tests.models import make_model
from tests.running import ROOT, settings_of, shortcuts

turn_off_telemetry()
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")
LONGEST = ("walk", "package", "interruptions", "new_families", "families")  # first, so that both workers end together
gc.set_threshold(50_000, 20, 20)  # the libraries' objects make every collection slow


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start every process afresh, not forked from a warm one")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: (*LONGEST, name := item.path.stem.removeprefix("test_")).index(name))


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(own.longrepr[2].removeprefix("Skipped: ") for own in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.items():
        terminalreporter.section(f"{count} TESTS DID NOT RUN: {reason}", "!", yellow=True, bold=True)


@pytest.fixture(scope="session", autouse=True)
def own_machine(tmp_path_factory):
    """One worker's benchmark does not hold up the other's tests, nor anyone's real runs."""
    os.environ["QPIPE_LOCKS"] = str(tmp_path_factory.mktemp("locks"))
    os.environ["QPIPE_RUNTIMES"] = str(tmp_path_factory.mktemp("runtimes"))  # the tests' are on the PATH


@pytest.fixture(scope="session", autouse=True)
def warm_processes(own_machine, pytestconfig):
    os.environ["PYTHONPATH"] = f"{ROOT / 'tests/startup'}{os.pathsep}{ROOT}"  # this tree, whichever is installed
    with nullcontext("") if pytestconfig.getoption("--cold") else warm.server() as path:
        os.environ["WARM_SOCKET"] = path
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_builds():
    with shortcuts():
        yield


@pytest.fixture(autouse=True)
def own_variables():
    """Importing GPTQModel moves HF_HOME and HF_HUB_CACHE for every later process."""
    with patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def own_folders(own_variables, tmp_path, monkeypatch):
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


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = Hub()
    for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"HF_ENDPOINT": server.address, "HF_HOME": tmp_path / "hf", "HF_HUB_DISABLE_XET": 1}.items():
        monkeypatch.setenv(name, str(value))
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="module")
def smollm2():
    try:
        return locate(settings_of("model=smollm2_135m").model)
    except Refusal as error:
        pytest.skip(f"the Hub is out of reach: {error.problems[0].cause}")
