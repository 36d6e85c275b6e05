"""The process environment: where the cache is, and what dependencies may not do."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DRIVER = "QPIPE_DRIVER_PID"  # set when `qpipe` runs the stage, unset under `dvc repro`
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "NNCF_CI": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
}


def turn_off_telemetry() -> None:
    """Must run before the dependencies are imported: OpenVINO sends an event on import."""
    os.environ.update(NO_TELEMETRY)


def cache_folder() -> Path:
    if chosen := os.environ.get("QPIPE_CACHE"):
        return Path(chosen).expanduser().resolve()
    return (Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qpipe").resolve()


@contextmanager
def temporary_variables(variables: dict[str, str]) -> Iterator[None]:
    """No other thread may start a process or copy the environment meanwhile."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
