"""Builds in transformers' layout: the same logits in other loaders, FP8 beside ModelOpt, and int8's speed."""

import argparse
import json
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import qpipe
from benchmarks.builds import build_with_qpipe, build_with_script
from benchmarks.inputs import folder_of, scoring_samples, share_calibration
from benchmarks.scores import source_logits
from qpipe.evaluate.scores import Scores, deviation, divergence
from qpipe.evaluate.torch_runners import logits_of
from qpipe.support.environment import temporary_variables

_BUILDS = (("gptq", "int4_sym"), ("awq", "int4_asym"), ("compressed_tensors", "int4_sym"))
_DECODED_AFTER, _STEPS_A_ROUND = 32, 8


def loaders(options: argparse.Namespace, work: Path) -> None:
    """qpipe's builds in the outside loaders, and AutoRound's GPTQ checkpoint in qpipe's."""
    source = folder_of(options.model)
    for target, recipe in _BUILDS:
        with temporary_variables({"QPIPE_CACHE": str(work / "loaders" / "cache")}):
            words = ("quant.method=rtn", "verify.samples=1", "benchmark.runs=1")
            report = qpipe.run(
                *words, model=source, target=target, quant=recipe, output=work / "loaders" / target
            ).report
        assert report is not None
        checks = {check["name"]: check["detail"] for check in report["verify"]["fidelity"]["checks"]}
        row = {"target": target, "runtime": report["verify"]["runtime"], "ours": checks["logits"]}
        print(json.dumps(row | {"theirs": checks.get("outside loader"), **report["benchmark"]["modes"]}), flush=True)
    shutil.rmtree(work / "loaders")
    sample = scoring_samples(source, "default")[0]
    (work / "sample.json").write_text(json.dumps(sample.tolist()), "utf-8")
    folder = build_with_script("auto-round", work / "peer", work, source, work / "sample.json", variant="_gptq").folder
    theirs, ours = (
        np.load(folder / "logits.npy"),
        logits_of(qpipe.from_quantized(folder, device="cpu", dtype="float32"), sample),
    )
    print(json.dumps({"written by": "AutoRound", "kl": divergence(theirs, ours), "deviation": deviation(theirs, ours)}))


def int8(options: argparse.Namespace, work: Path) -> None:
    """CPU time of 8-bit weights in `from_quantized` over the float model's in the same type, on one thread."""
    source = folder_of(options.model)
    words = ("target=compressed_tensors", "quant=int8", "quant.method=rtn", f"quant.group_size={options.group_size}")
    folder = build_with_qpipe(source, work / "int8", *words).folder
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for dtype in options.dtypes:
        plain = AutoModelForCausalLM.from_pretrained(source, dtype=dtype, use_kernels=False).eval()
        models = (plain, qpipe.from_quantized(folder, device="cpu", dtype=dtype))
        tokens = torch.randint(plain.config.vocab_size, (1, max(_DECODED_AFTER, *options.prompts)))
        steps = [_decoder(model, tokens[:, :_DECODED_AFTER]) for model in models]
        row = _in_turns(steps, options.rounds * _STEPS_A_ROUND)
        print(json.dumps({"dtype": dtype, "task": "a decoded token", **row}), flush=True)
        for length in options.prompts:
            row = _in_turns([partial(own, tokens[:, :length], logits_to_keep=1) for own in models], options.rounds)
            print(json.dumps({"dtype": dtype, "task": f"a prompt of {length}", **row}), flush=True)
    shutil.rmtree(work / "int8")


@torch.no_grad()
def _decoder(model: Any, prompt: torch.Tensor) -> Callable[[], Any]:
    return partial(model, prompt[:, -1:], cache=model(prompt, logits_to_keep=1).cache)


@torch.no_grad()
def _in_turns(calls: list[Callable[[], Any]], rounds: int) -> dict[str, float]:
    """The float model's call and the packed one's. They take turns to go first, and the first round warms up."""
    seconds = np.zeros((1 + rounds, 2))
    for number in range(1 + rounds):
        for which in (number % 2, 1 - number % 2):
            start = time.process_time()
            calls[which]()
            seconds[number, which] = time.process_time() - start
    plain, packed = seconds[1:].T
    low, middle, high = np.percentile(packed / plain, [20, 50, 80])
    found = {
        "float_ms": 1000 * median(plain),
        "int8_ms": 1000 * median(packed),
        "ratio": middle,
        "p20": low,
        "p80": high,
    }
    return {name: round(float(own), 2) for name, own in found.items()}


def fp8(options: argparse.Namespace, work: Path) -> None:
    """Error of FP8 weights and inputs. Each tool's files are read and emulated by `from_quantized`, in float32."""
    source = folder_of(options.model)
    words, scoring = share_calibration(source, options.calibration, work), scoring_samples(source, options.scoring)
    expected, own = source_logits(source, scoring), ("quant=fp8", "target=tensorrt_llm", *words)
    builds = {
        "ModelOpt": lambda: build_with_script(
            "modelopt", work / "peer", work, "FP8_DEFAULT_CFG", source, work / "samples.json"
        ),
        "qpipe": lambda: build_with_qpipe(source, work / "qpipe", *own),
        "qpipe, rtn": lambda: build_with_qpipe(source, work / "qpipe", *own, "quant.method=rtn"),
    }
    for tool, build in builds.items():
        built, scores = build(), Scores()
        model = qpipe.from_quantized(built.folder, device="cpu", dtype=torch.float32)
        for sample, logits in zip(scoring, expected, strict=True):
            scores.add(sample, logits, logits_of(model, sample))
        usage = {"seconds": built.usage.seconds, "memory_bytes": built.usage.memory_bytes, "bytes": built.weight_bytes}
        print(json.dumps({"tool": tool, **scores.summary(), **usage}), flush=True)
