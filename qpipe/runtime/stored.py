"""Finds a quantized checkpoint's files, in a folder or on the Hub, and maps and writes files of tensors."""

import pickle
import zipfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors, hf_hub_download
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from qpipe.checkpoint.hub import explain, quiet, retried
from qpipe.checkpoint.quantized import SETTINGS_FILES, merged_settings
from qpipe.checkpoint.tensors import read_header
from qpipe.errors import one_line, refusal
from qpipe.support.files import Json, atomic, read_json

_OTHER_BUILDS = {"openvino_model.xml": "OpenVINO GenAI", "*.gguf": "llama.cpp", "rank0.safetensors": "trtllm-build"}
_ENDINGS = {None: (".safetensors", ".bin", ".pt"), False: (".bin", ".pt", ".safetensors"), True: (".safetensors",)}


class StoredModel:
    """`hub` has huggingface_hub's own options."""

    def __init__(self, location: str, subfolder: str, hub: dict[str, Any]) -> None:
        self.location, self.subfolder, self.hub = location, subfolder, dict(hub)
        path = Path(location).expanduser()
        self._folder = path / subfolder if path.is_dir() else None
        if self._folder is None and (path.exists() or location.startswith((".", "/", "~")) or location.count("/") > 1):
            raise refusal(f"{location} is not a folder.", "give the folder that holds config.json, or a Hub id.")
        if self._folder:
            if (self._folder / "report.json").exists() and (self._folder / "model").is_dir():
                self._folder /= "model"
            for pattern, runtime in _OTHER_BUILDS.items():
                if any(self._folder.glob(pattern)) and not any(self._folder.glob("*model*.safetensors")):
                    raise refusal(f"{location} is a build for {runtime}.", "load it there, or build with target=gptq.")
            self.location, self.subfolder, self.hub = str(self._folder), "", {}
        config = self.find("config.json")
        if config is None:
            raise refusal(
                f"{location} has no config.json{f' in {subfolder}' if subfolder else ''}.",
                "check the name and the subfolder.",
            )
        self.config = read_json(config)

    def find(self, name: str) -> Path | None:
        if self._folder:
            return self._folder / name if (self._folder / name).is_file() else None
        try:
            with quiet() if name.endswith(".json") else nullcontext():
                place: dict[str, Any] = self.hub | {"subfolder": self.subfolder or None}
                return Path(retried(lambda: hf_hub_download(self.location, name, **place)))
        except Exception as error:  # the client's network errors share no base class
            is_offline = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and not (is_offline and name == "config.json"):
                return None
            raise explain(error, self.location) from None

    def settings(self) -> Json:
        own = next(filter(None, map(self.find, SETTINGS_FILES)), None)
        return merged_settings(self.config, read_json(own) if own else {})

    def tensors(self, basename: str | None, settings: Json, use_safetensors: bool | None) -> dict[str, Tensor]:
        usual = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
        stems = [basename] if basename else [settings.get("model_file_base_name"), "model", usual, "pytorch_model"]
        endings = _ENDINGS[None if use_safetensors is None else bool(use_safetensors)]
        names = [f"{stem}{ending}" for ending in endings for stem in dict.fromkeys(filter(None, stems))]
        for name in [*([basename] if basename and basename.endswith(endings) else []), *names]:
            if index := self.find(f"{name}.index.json"):
                return {key: own for file in self._shards(index) for key, own in mapped(file).items()}
            if single := self.find(name):
                return mapped(single)
        present = sorted(path.stem for path in self._folder.glob("*.safetensors")) if self._folder else []
        fix = (
            f"pass model_basename={present[0]!r}."
            if present
            else "pass model_basename, the file's name without its ending."
        )
        fix += " For a pickle, leave use_safetensors out." if use_safetensors else ""
        raise refusal(f"{self.location} has no {names[0]}, nor weights under another usual name.", fix)

    def _shards(self, index: Path) -> list[Path]:
        listed = read_json(index).get("weight_map")
        if not (isinstance(listed, dict) and listed):
            raise refusal(f"{index} has no weight_map.", "fetch it again.")
        found = {name: self.find(Path(name).name) for name in sorted(set(map(str, listed.values())))}
        if missing := [name for name, path in found.items() if path is None]:
            raise refusal(
                f"{index.name} lists {missing[0]}, which {self.location} lacks.", "download the missing file."
            )
        return [path for path in found.values() if path]


def write_safetensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Under another name first: the file that it replaces may be mapped, even by these tensors."""
    apart, seen = {}, set[int]()
    for name, tensor in tensors.items():
        own = tensor.cpu().contiguous()
        apart[name] = own.clone() if own.untyped_storage().data_ptr() in seen else own  # the format has no ties
        seen.add(own.untyped_storage().data_ptr())
    with atomic(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        save_file(apart, partial, {"format": "pt"})
        partial.chmod(mode)  # safetensors lets only the owner read


def mapped(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        names = read_header(path).tensors  # refuses a damaged file by name
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in names}
    try:
        return dict(torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except (pickle.UnpicklingError, EOFError, RuntimeError, TypeError, ValueError) as error:
        cause = f"{path} cannot be read as plain tensors: {one_line(error, 150)}"
        raise refusal(cause, "fetch it again, or convert it to safetensors.") from None
