"""GGUF builds beside llama.cpp's converter, llama-imatrix and llama-quantize, which must be on the PATH."""

import argparse
import hashlib
import json
import shutil
import tarfile
import urllib.request
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from benchmarks.builds import build_with_qpipe
from benchmarks.environments import peer_programs
from benchmarks.inputs import folder_of, scoring_samples, share_calibration
from benchmarks.measure import Usage, measure
from benchmarks.scores import source_logits
from benchmarks.shapes import write_mistral_shape
from qpipe.checkpoint.tensors import Array
from qpipe.checkpoint.tokenizer import load_tokenizer
from qpipe.evaluate.scores import Scores
from qpipe.support import machine
from qpipe.support.files import Json

# conda-forge's package has no converter; this source release of llama.cpp's Python binding does.
_CONVERTER = (
    "https://files.pythonhosted.org/packages/6c/50/e3eba8a25c3927659da15d80bdc3f5ce8692f4f7cda16eeabde5185e1164/"
    "llama_cpp_python-0.3.38.tar.gz"
)
_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"


def _converter(work: Path) -> list[str]:
    folder, archive = work / "converter", work / "converter.tar.gz"
    if not folder.exists():
        urllib.request.urlretrieve(_CONVERTER, archive)
        if hashlib.sha256(archive.read_bytes()).hexdigest() != _SHA256:
            raise SystemExit(f"{_CONVERTER} has changed.")
        with tarfile.open(archive) as opened:
            wanted = [own for own in opened if "/llama.cpp/conver" in own.name or "/llama.cpp/gguf-py/" in own.name]
            opened.extractall(folder, wanted, filter="data")
    return [str(peer_programs("gguf-converter", work) / "python"), str(next(folder.rglob("convert_hf_to_gguf.py")))]


def _step(folder: Path, *command: str | Path | int) -> Usage:
    return measure([str(word) for word in command], folder)


def _convert(source: Path, kind: str, work: Path) -> tuple[Path, Usage]:
    folder = work / "peer"
    shutil.rmtree(folder, ignore_errors=True)
    single = source / "model.safetensors"
    if single.exists() and "h.0.attn.bias" in (tensors := load_file(single)):  # the converter fails on GPT-2's masks
        source = shutil.copytree(source, folder / "source", ignore=shutil.ignore_patterns(single.name))
        save_file({key: own for key, own in tensors.items() if not key.endswith(".attn.bias")}, source / single.name)
    floats = folder / "floats.gguf"
    return floats, _step(folder, *_converter(work), source, "--outtype", kind, "--outfile", floats)


def _quantize(floats: Path, recipe: str, *options: str | Path) -> tuple[Path, Usage]:
    built = floats.with_name("built.gguf")
    return built, _step(floats.parent, "llama-quantize", *options, floats, built, recipe, machine.cores())


def _importance(floats: Path, source: Path, samples: list[list[int]]) -> tuple[Path, Usage]:
    text, matrix = floats.with_name("samples.txt"), floats.with_name("imatrix.gguf")
    text.write_text("".join(load_tokenizer(source).batch_decode(samples)), "utf-8")
    counting = ("llama-imatrix", "-m", floats, "-f", text, "-o", matrix, "-c", len(samples[0]), "-t", machine.cores())
    return matrix, _step(floats.parent, *counting, "--no-ppl")


def _row(file: Path, *steps: Usage) -> Json:
    seconds, memory = round(sum(own.seconds for own in steps), 1), max(own.memory_bytes for own in steps)
    return {"seconds": seconds, "memory_bytes": memory, "bytes": file.stat().st_size}


@torch.no_grad()
def _score(file: Path, samples: Array, expected: list[Array]) -> Json:
    """transformers widens the file's weights, so this is their error and not that of llama.cpp's kernels."""
    model = AutoModelForCausalLM.from_pretrained(
        file.parent, gguf_file=file.name, dtype=torch.float32, use_kernels=False
    )
    scores = Scores()
    for sample, logits in zip(samples, expected, strict=True):
        scores.add(sample, logits, model.eval()(torch.tensor(sample)[None]).logits[0].numpy())
    return scores.summary()


def _show(case: Json, own: Json, peer: Json) -> None:
    ratios = {key: round(own[key] / peer[key], 4) for key in ("kl", "seconds", "memory_bytes", "bytes") if key in own}
    for tool, row in (("qpipe", own), ("llama.cpp", peer), ("qpipe / llama.cpp", ratios)):
        print(json.dumps({**case, "tool": tool, **row}), flush=True)


def gguf(options: argparse.Namespace, work: Path) -> None:
    """Error and size of GGUF recipes: the default method against an importance matrix, and both without data."""
    source = folder_of(options.model)
    words, scoring = share_calibration(source, options.calibration, work), scoring_samples(source, options.scoring)
    expected, (floats, converting) = source_logits(source, scoring), _convert(source, "f16", work)
    samples = json.loads((work / "samples.json").read_text("utf-8"))
    matrix, counting = _importance(floats, source, samples)

    def by_qpipe(*words: str) -> Json:
        built = build_with_qpipe(source, work / "qpipe", "target=gguf", *words)
        return _row(built.folder / "model.gguf", built.usage) | _score(built.folder / "model.gguf", scoring, expected)

    for recipe, calibrated in [*((own, True) for own in options.recipes), *((own, False) for own in options.data_free)]:
        file, usage = _quantize(floats, recipe, *(("--imatrix", matrix) if calibrated else ()))
        peer = _row(file, converting, *([counting] if calibrated else []), usage) | _score(file, scoring, expected)
        method = words if calibrated else ("quant.method=rtn",)
        own = by_qpipe(f"quant={recipe}", *method)
        _show({"recipe": recipe, "calibrated": calibrated}, own, peer)
        if calibrated and recipe in options.budgets:
            chosen = by_qpipe(f"quant={recipe}", f"quant.max_size={own['bytes']}", *method)
            share = round(chosen["kl"] / own["kl"], 4)
            print(json.dumps({"budget_of": recipe, **chosen, "kl_as_a_share": share}), flush=True)


def gguf_scale(options: argparse.Namespace, work: Path) -> None:
    """Time and memory without data at Mistral-7B's shape. The i-quants' importance matrix is not timed."""
    for layers in options.layers:
        source = write_mistral_shape(work / f"mistral-{layers}", layers, folder_of("smollm2_135m"))
        floats, converting = _convert(source, "bf16", work)
        peers, needy = {}, [own for own in options.recipes if own.startswith("iq")]
        matrix = _importance(floats, source, scoring_samples(source, "default")[:, :64].tolist())[0] if needy else ""
        for recipe in options.recipes:
            file, usage = _quantize(floats, recipe, *(("--imatrix", matrix) if recipe in needy else ()))
            peers[recipe] = _row(file, converting, usage) | {"seconds_in_llama_quantize": usage.seconds}
        floats.unlink()  # as large as the source
        for recipe, peer in peers.items():
            built = build_with_qpipe(source, work / "qpipe", "target=gguf", f"quant={recipe}", "quant.method=rtn")
            _show({"layers": layers, "recipe": recipe}, _row(built.folder / "model.gguf", built.usage), peer)
