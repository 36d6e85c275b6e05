"""The fidelity gate: the files are read back exactly in qpipe's runtime, and then vLLM loads, scores and generates."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from qpipe.checkpoint.probes import PROBES
from qpipe.checkpoint.tensors import Array
from qpipe.config.schema import TargetSettings
from qpipe.errors import one_line
from qpipe.model.survey import OWN_CODE
from qpipe.support.files import Json
from qpipe.targets._transformers import verification as own_runtime
from qpipe.targets._transformers.outside import torch_device
from qpipe.targets.trial import SAMPLE_PROMPT, SAMPLE_TOKENS, Check, Outcome, Trial, failing_as
from qpipe.targets.vllm import environment
from qpipe.targets.vllm.environment import Installation
from qpipe.targets.vllm.jobs import loading_job, running_job

_STAND_INS = (
    "vLLM chose its kernels as on {device}, and plain torch ran in their place. That proves its config, loader, "
    "tokenizer, model code and decoding from a cache; not the kernels, their repacking or their speed."
)


def jobs_of(trial: Trial, target: TargetSettings, vllm: Installation) -> list[Json]:
    """The run; and if that has fewer ranks than the target, the loading of one of those."""
    info, prompt = trial.model.info, trial.tokenizer(SAMPLE_PROMPT).input_ids
    count = max(1, min(SAMPLE_TOKENS, info.max_positions - len(prompt)))
    length, trusted = max(trial.tokens.shape[1] + 1, len(prompt) + count), OWN_CODE in info.traits
    run = running_job(vllm, loading_job(trial.build, trial.work / "run", target, length, trusted))
    run |= {"probes": list(PROBES), "prompt": prompt, "new_tokens": count, "samples": trial.tokens.tolist()}
    is_apart = run["ranks"] < target.tp and not vllm.device
    return [run, *([loading_job(trial.build, trial.work / "rank", target, length, trusted)] if is_apart else [])]


def verify_build(trial: Trial, target: TargetSettings, kv_cache: str | None) -> Outcome:
    if not ((vllm := environment.find()) and vllm.is_usable):
        raise RuntimeError("vLLM has gone since the plan: run `qpipe setup vllm`")
    jobs = jobs_of(trial, target, vllm)
    return judged(trial, target, kv_cache, vllm, jobs, environment.ask(vllm, jobs, trial.threads))


def judged(
    trial: Trial,
    target: TargetSettings,
    kv_cache: str | None,
    vllm: Installation,
    jobs: list[Json],
    answers: list[Json],
) -> Outcome:
    job, found, notes = jobs[0], answers[0], list[str]()
    has_run = not ("error" in found or "lacking" in found)
    checks = [
        _loading(found, "vLLM"),
        *(_loading(own, f"vLLM, rank {target.tp} of {target.tp}") for own in answers[1:]),
    ]
    facts: Json = {"device": vllm.device or "cpu", "ran_on_target_device": _is_target(vllm, target)}
    facts |= {"kernels": dict(Counter(found.get("kernels", {}).values())), "ranks": job["ranks"]}
    facts["scored_in"] = str(vllm) if has_run else own_runtime.NAME
    other_kl = dict[str, float]()
    with failing_as("logits", checks, Exception):
        dtype = getattr(torch, found.get("dtype", "bfloat16"))
        device = torch_device("gpu" if vllm.device else "cpu")
        first = replace(trial, tokens=trial.tokens[:1], score=lambda *_: None) if has_run else trial
        picture = own_runtime.image_prompt(trial, notes)
        noise, _, other_kl = own_runtime.read_back(first, device, dtype, kv_cache, checks, picture)
        if has_run:
            checks += _compared(trial, job, found, device, noise)
            facts["sample"] = {"prompt": SAMPLE_PROMPT, "text": trial.tokenizer.decode(found["new"])}
    runtime = f"vLLM {vllm.version}'s loader, and {own_runtime.NAME}" if "lacking" in found else str(vllm)
    notes += _limits(trial, target, vllm, job, found)
    return Outcome(runtime, checks, facts, notes, emulated=not vllm.device, other_kl={} if has_run else other_kl)


def _is_target(vllm: Installation, target: TargetSettings) -> bool:
    return target.device.lower() in str(vllm.device).lower().replace(" ", "")


def _loading(found: Json, name: str) -> Check:
    if "error" in found or "kernels" not in found:
        return Check(name, False, f"the runtime failed: {one_line(ValueError(found.get('error') or found['lacking']))}")
    counts = ", ".join(f"{count} by {kernel}" for kernel, count in Counter(found["kernels"].values()).most_common())
    return Check(name, bool(counts), f"it finds every tensor, and takes its quantized layers: {counts or 'none'}")


def _compared(trial: Trial, job: Json, found: Json, device: str, noise: Array) -> list[Check]:
    def logits(sample: int) -> Array:
        return load_file(Path(job["folder"], f"{sample}.safetensors"))["logits"].float().numpy()

    for sample in range(len(trial.tokens)):
        trial.score(sample, logits(sample))
    differing = [own for own, ids in zip(PROBES, found["probes"], strict=True) if ids != trial.tokenizer(own).input_ids]
    detail = f"it differs on {differing[0]!r}" if differing else f"the source's ids on {len(PROBES)} probes"
    return [
        Check("vLLM's tokenizer", not differing, detail),
        own_runtime.within_noise("vLLM's logits", trial, trial.expected, logits(0), noise),
        replace(own_runtime.judged(trial, device, job["prompt"], found["new"], noise), name="vLLM's generation"),
    ]


def _limits(trial: Trial, target: TargetSettings, vllm: Installation, job: Json, found: Json) -> list[str]:
    notes = []
    if "lacking" in found:
        kernel = found["lacking"].partition(": ")[2]
        notes.append(f"vLLM loaded the build and did not run it, as there is no stand-in for {kernel}.")
    elif not vllm.device and "error" not in found:
        notes.append(_STAND_INS.format(device=target.device))
    if job["ranks"] < target.tp:
        notes.append(f"vLLM ran on one rank, and not on {target.tp}.")
    if trial.model.source.tensor_map.towers:
        notes.append("the vision part was not loaded in vLLM, which ran the language model alone.")
    return notes
