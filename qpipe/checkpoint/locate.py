"""`model=` -> a Source."""

import re
from pathlib import Path

from qpipe.checkpoint.source import Source
from qpipe.config.schema import ModelSettings
from qpipe.errors import refusal

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def locate(model: ModelSettings) -> Source:
    path = Path(model.id).expanduser()
    if path.is_file():
        raise refusal(f"model={model.id} is a file.", "name the folder that holds config.json and the safetensors.")
    if not path.is_dir():
        if not _HUB_ID.fullmatch(model.id):
            raise refusal(f"the folder {model.id} does not exist.", "check the path, or give a Hub id: owner/name.")
        from qpipe.checkpoint.hub import open_repository

        return open_repository(model)
    if model.revision:
        raise refusal(f"model.revision cannot apply: {model.id} is a folder.", "remove it, or give a Hub id.")
    folder = (path / (model.subfolder or "")).resolve()
    try:
        return Source(folder)
    except OSError as error:
        raise refusal(f"{folder} cannot be read: {error.strerror}.", "check model= and model.subfolder.") from None
