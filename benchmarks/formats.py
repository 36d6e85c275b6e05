"""FP4, FP8 without data and MLX's grid, each beside the format's own tools."""

import argparse
import json
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import qpipe
from benchmarks.builds import Built, build_with_qpipe, build_with_script
from benchmarks.inputs import folder_of, scoring_samples, share_calibration
from benchmarks.measure import measure
from benchmarks.scores import source_logits
from benchmarks.shapes import write_mistral_shape
from qpipe.checkpoint.tensors import Array
from qpipe.evaluate.scores import Scores
from qpipe.evaluate.torch_runners import logits_of
from qpipe.support.files import Json, read_json

_PACKED = "target=compressed_tensors"
CASES = {  # qpipe's words, and each peer with its recipe
    "nvfp4a16": (f"quant=nvfp4a16 {_PACKED}", {"llm-compressor": "NVFP4A16", "modelopt": "W4A16_NVFP4_CFG"}),
    "mxfp4": (f"quant=mxfp4 {_PACKED}", {"llm-compressor": "MXFP4A16"}),
    "nvfp4": (f"quant=nvfp4 {_PACKED}", {"llm-compressor": "NVFP4", "modelopt": "NVFP4_W4A4_WEIGHT_LOCAL_HESSIAN_CFG"}),
    "fp8_dynamic": (f"quant=fp8_dynamic {_PACKED}", {"llm-compressor": "FP8_DYNAMIC"}),
    "fp8_block": (f"quant=fp8_block {_PACKED}", {"llm-compressor": "FP8_BLOCK"}),
    "mlx": ("quant=int4_asym quant.group_size=64 target=mlx", {"mlx_lm.convert": ""}),
}


def _loader_of(folder: Path) -> Callable[[Array], Array]:
    """The format's own, in float32. ModelOpt's files have none for a CPU, so qpipe's runtime reads those."""
    config = read_json(folder / "config.json")
    if "quantization" in config:
        from qpipe.targets.mlx.running import for_long_texts, loaded, place
        from qpipe.targets.mlx.running import logits_of as in_mlx

        place()
        return partial(in_mlx, for_long_texts(loaded(folder, in_float32=True)))
    if config["quantization_config"]["quant_method"] == "modelopt":
        return partial(logits_of, qpipe.from_quantized(folder, device="cpu", dtype=torch.float32))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False).eval()
    with suppress(RuntimeError):  # the first call widens the weights, and FP4's to bfloat16
        model(torch.zeros(1, 1, dtype=torch.long))
    return partial(logits_of, torch.nn.Module.float(model))  # transformers refuses its own for a quantized model


def _by_peer(peer: str, recipe: str, source: Path, work: Path) -> Built:
    folder = work / "peer"
    if recipe:
        return build_with_script(peer, folder, work, recipe, source, work / "samples.json")
    shutil.rmtree(folder, ignore_errors=True)
    words = ("convert", "--hf-path", source, "--mlx-path", folder / "build", "-q", "--q-bits", 4, "--q-group-size", 64)
    return Built(folder / "build", measure([sys.executable, "-m", "mlx_lm", *map(str, words)], folder))


def formats(options: argparse.Namespace, work: Path) -> None:
    """Error, size and time of each recipe beside its peers."""
    source = folder_of(options.model)
    text, scoring = share_calibration(source, options.calibration, work), scoring_samples(source, options.scoring)
    expected = source_logits(source, scoring)

    def row(case: str, tool: str, built: Built) -> Json:
        run, scores = _loader_of(built.folder), Scores()
        for sample, logits in zip(scoring, expected, strict=True):
            scores.add(sample, logits, run(sample))
        usage = {"seconds": built.usage.seconds, "memory_bytes": built.usage.memory_bytes, "bytes": built.weight_bytes}
        print(json.dumps({"case": case, "tool": tool, **scores.summary(), **usage}), flush=True)
        return usage | {"kl": scores.kl}

    for case in options.cases:
        words, peers = CASES[case]
        own = row(case, "qpipe", build_with_qpipe(source, work / "qpipe", *words.split(), *text))
        for peer, recipe in peers.items():
            try:
                other = row(case, peer, _by_peer(peer, recipe, source, work))
            except (SystemExit, ValueError, RuntimeError) as error:
                print(json.dumps({"case": case, "tool": peer, "failed": str(error)[:300]}), flush=True)
                continue
            shares = {key: round(own[key] / other[key], 4) for key in own}
            print(json.dumps({"case": case, "tool": f"qpipe / {peer}", **shares}), flush=True)


def formats_scale(options: argparse.Namespace, work: Path) -> None:
    """Time and memory without data at Mistral-7B's shape, beside int4's."""
    source = write_mistral_shape(work / f"mistral-{options.layers}", options.layers, folder_of("smollm2_135m"))
    cases = {"int4_sym": f"quant=int4_sym {_PACKED}", "w8a8_dynamic": f"quant=w8a8_dynamic {_PACKED}"}
    cases |= {case: words for case, (words, _) in CASES.items() if case != "nvfp4"}  # which measures its inputs
    usages = {}
    for case, words in cases.items():
        own = usages[case] = build_with_qpipe(source, work / "qpipe", *words.split(), "quant.method=rtn").usage
        share = round(own.seconds / usages["int4_sym"].seconds, 2)
        print(
            json.dumps({"case": case, "seconds": own.seconds, "memory_bytes": own.memory_bytes, "of_int4": share}),
            flush=True,
        )
