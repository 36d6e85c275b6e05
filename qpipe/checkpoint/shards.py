"""Which files hold a checkpoint's weights, and what is in them."""

from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch

from qpipe.checkpoint.source import INDEX_FILE, Source
from qpipe.checkpoint.tensors import TensorInfo
from qpipe.errors import Findings, Refusal, refusal, some_of
from qpipe.support.files import Json, read_json

SINGLE_FILE = "model.safetensors"
_SAVE_AGAIN = "load it with transformers and write it again with save_pretrained()."
_OTHER_LAYOUTS = (  # file pattern, what it is, the fix
    ("adapter_config.json", "only a LoRA adapter", "merge it into its base model with PEFT's merge_and_unload()."),
    ("model-*-of-*.safetensors", f"shards but no {INDEX_FILE}", "fetch the index from where the shards came."),
    ("consolidated*", "only the vendor's own layout", "use the release of this model in transformers' layout."),
    ("pytorch_model*.bin", "only pickled weights", _SAVE_AGAIN),
    ("*.gguf", "only GGUF files", "use the model's safetensors release."),
)


def read_config(source: Source) -> Json:
    if "config.json" in source.files:
        return read_json(source.folder / "config.json")
    if inner := sorted(source.folder.glob("*/config.json")):
        raise refusal(f"{source.label} has no config.json.", f"set model.subfolder={inner[0].parent.name}.")
    if any(fnmatch(name, pattern) for name in source.files for pattern, _, _ in _OTHER_LAYOUTS):
        _weight_files(source)
    raise refusal(f"{source.label} has no config.json.", "name a model folder in transformers' layout.")


def read_tensors(source: Source) -> dict[str, TensorInfo]:
    """Every tensor of the checkpoint. Where there is an index it decides, and other weight files are not read."""
    files, index = _weight_files(source)
    findings = Findings()
    if absent := [file for file in files if file not in source.files]:
        fix = "download the missing files."
        if SINGLE_FILE in source.files:
            fix = f"if {SINGLE_FILE} is the model, the index is stale: delete it."
        findings.refuse(f"{INDEX_FILE} lists {some_of(absent)}, missing from {source.label}.", fix)
    headers = {}
    with ThreadPoolExecutor(8) as pool:
        for file, future in [(file, pool.submit(source.header, file)) for file in files if file not in absent]:
            with findings.collect():
                headers[file] = future.result()
    if stale := [f"{name} in {file}" for name, file in index.items() if name not in headers.get(file, [name])]:
        cause = f"{INDEX_FILE} is stale: it lists {some_of(stale)}, but the tensors are not there."
        findings.refuse(cause, "fetch the index and the shards again, from one revision.")
    findings.raise_problems()
    return {
        name: info for file, header in headers.items() for name, info in header.items() if index.get(name, file) == file
    }


def _weight_files(source: Source) -> tuple[list[str], dict[str, str]]:
    if INDEX_FILE in source.files:
        index = read_json(source.folder / INDEX_FILE).get("weight_map")
        if not (isinstance(index, dict) and index and all(isinstance(file, str) for file in index.values())):
            raise refusal(f"{INDEX_FILE} in {source.label} has no valid weight_map.", "fetch the index again.")
        return sorted(set(index.values())), index
    if SINGLE_FILE in source.files:
        return [SINGLE_FILE], {}
    raise _no_weights(source)


def _no_weights(source: Source) -> Refusal:
    for pattern, what, fix in _OTHER_LAYOUTS:
        if found := sorted(name for name in source.files if fnmatch(name, pattern)):
            return refusal(f"{source.label} holds {what} ({some_of(found, 2)}), which qpipe does not read.", fix)
    return refusal(f"{source.label} has neither {SINGLE_FILE} nor {INDEX_FILE}.", "download the model's weights.")
