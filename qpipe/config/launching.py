"""Hydra's launchers, as a map of one function over some texts."""

import base64
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.callbacks import Callbacks
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, open_dict
from omegaconf.errors import OmegaConfBaseException

from qpipe.config.compose import own_hydra
from qpipe.errors import nearest, one_line, refusal

_EXTRAS = {"ray": "ray", "submitit_local": "submitit", "submitit_slurm": "submitit"}
_QUIET = ("hydra/hydra_logging=none", "hydra/job_logging=none", "hydra.output_subdir=null", "hydra.sweep.subdir=.")


@dataclass(frozen=True)
class _Task:
    work: Callable[[str], Any]

    def __call__(self, config: DictConfig) -> Any:
        return self.work(base64.b64decode(config.job).decode())


@dataclass(frozen=True)
class Launcher:
    name: str
    words: tuple[str, ...]

    def map(self, work: Callable[[str], Any], jobs: Sequence[str], folder: Path) -> list[Any]:
        """`work` must pickle. submitit keeps its logs in `folder`."""
        with own_hydra(), hydra.initialize(config_path=None, version_base="1.3"):
            context, config = self._composed(folder)
            if not jobs:
                return []
            launcher = Plugins.instance().instantiate_launcher(
                hydra_context=context, task_function=_Task(work), config=config
            )
            overrides = [[f"job='{base64.b64encode(job.encode()).decode()}'"] for job in jobs]
            return [done.return_value for done in launcher.launch(overrides, 0)]

    def _composed(self, folder: Path) -> tuple[HydraContext, DictConfig]:
        ConfigStore.instance().store(name="qpipe_job", node={"job": ""})
        loader = GlobalHydra.instance().config_loader()
        if self.name not in (known := loader.get_group_options("hydra/launcher")):
            fix = f"did you mean hydra/launcher={nearest(self.name, {*known, *_EXTRAS})}?"
            fix = f"install qpipe's extra `{_EXTRAS[self.name]}`." if self.name in _EXTRAS else fix
            raise refusal(f"hydra/launcher={self.name} is not one of: {', '.join(known)}.", fix)
        place = (
            "." if self.name == "ray" else str(folder).replace("\\", "\\\\").replace("'", "\\'")
        )  # Ray's workers make it
        words = [*_QUIET, f"hydra.sweep.dir='{place}'", *self.words]
        try:
            config = loader.load_configuration("qpipe_job", words, RunMode.MULTIRUN)
        except (HydraException, OmegaConfBaseException) as error:
            cause = f"the launcher's settings cannot be composed: {one_line(ValueError(str(error).splitlines()[0]))}"
            raise refusal(cause, "check the hydra.launcher keys; a new one starts with +.") from None
        if self.name == "ray":
            # It joins a cluster and never starts one: a new head asks the clouds' metadata services where it runs.
            with open_dict(start := config.hydra.launcher.ray.init):
                start.merge_with({"address": start.address or "auto", "object_store_memory": None})
                start.setdefault("logging_level", "ERROR")
        return HydraContext(loader, Callbacks(config)), config


def split_launcher(words: Sequence[str]) -> tuple[Launcher | None, list[str]]:
    """The launcher that some of the words choose and set up, and the other words."""
    own = [word for word in words if re.match(r"[+~]*hydra(/launcher=|\.launcher\.)", word)]
    names = [word.partition("=")[2] for word in own if word.startswith("hydra/")]
    if own and not names:
        raise refusal(f"{own[0]} sets up a launcher, and none is chosen.", "add hydra/launcher=ray or submitit_slurm.")
    return Launcher(names[-1], tuple(own)) if own and names[-1] != "basic" else None, [
        word for word in words if word not in own
    ]
