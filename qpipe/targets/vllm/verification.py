"""The fidelity gate: the files are read back exactly in qpipe's runtime, and then vLLM loads, scores and generates."""

from collections import Counter
from dataclasses import replace

import torch
from transformers import AutoTokenizer

from qpipe.checkpoint.probes import PROBES
from qpipe.checkpoint.tensors import Array
from qpipe.config.schema import TargetSettings
from qpipe.errors import failure, one_line
from qpipe.evaluate.questions import SAMPLE_PROMPT, SAMPLE_TOKENS
from qpipe.evaluate.scores import Scores
from qpipe.support.files import Json
from qpipe.targets._transformers import verification as own_runtime
from qpipe.targets._transformers.outside import torch_device
from qpipe.targets.trial import Check, Outcome, Trial, failing_as
from qpipe.targets.vllm import accepts, environment
from qpipe.targets.vllm.environment import Installation
from qpipe.targets.vllm.jobs import loading_job, running_job
from qpipe.targets.vllm.runner import VllmRunner, asking, logits_in

IN_VLLM = "in vLLM"
_STAND_INS = (
    "vLLM ran on a CPU, with plain torch in place of the kernels that it chose for {device}. That proves its config, "
    "loader, tokenizer, model code and decoding from a cache; not the kernels, their repacking or their speed."
)


def _jobs(trial: Trial, target: TargetSettings, vllm: Installation) -> list[Json]:
    """The run; and if that has fewer ranks than the target, the loading of one. Some types can only be loaded."""
    info, prompt = trial.model.info, trial.tokenizer(SAMPLE_PROMPT).input_ids
    count = max(1, min(SAMPLE_TOKENS, info.max_positions - len(prompt)))
    length, trusted = max(len(trial.sample) + 1, len(prompt) + count, trial.context + 1), trial.trusted
    rank = loading_job(trial.build, trial.work / "rank", target, length, trusted)
    if not (vllm.device or accepts.has_stand_ins(info)):
        return [rank]
    run = running_job(vllm, loading_job(trial.build, trial.work / "run", target, length, trusted))
    run |= {"probes": list(PROBES), "prompt": prompt, "new_tokens": count, **asking(vllm, trial.questions)}
    run["samples"] = trial.tokens[:, : len(trial.sample)].tolist()
    return [run, rank] if run["ranks"] < target.tp and not vllm.device else [run]


def verify_build(trial: Trial, target: TargetSettings, kv_cache: str | None) -> Outcome:
    if not ((vllm := environment.find()) and vllm.is_usable):
        raise failure("vLLM has gone since the plan was made.", "run `qpipe setup vllm`.")
    jobs = _jobs(trial, target, vllm)
    answers = environment.ask(vllm, jobs, trial.threads)
    job, found, notes, other_kl = jobs[0], answers[0], list[str](), dict[str, float]()
    checks, has_run = list(map(_loading, jobs, answers)), job["runs"] and "error" not in found
    facts: Json = {"device": vllm.device or "cpu", "ran_on_target_device": _is_target(vllm, target)}
    facts |= {"kernels": dict(Counter(found.get("kernels", {}).values()))}
    facts["scored_in"] = own_runtime.NAME
    with failing_as("logits", checks, Exception):
        dtype, device = getattr(torch, found.get("dtype", "bfloat16")), torch_device("gpu" if vllm.device else "cpu")
        picture = own_runtime.image_prompt(trial, notes)
        noise, _, other_kl = own_runtime.read_back(trial, device, dtype, kv_cache, checks, picture)
        if has_run:
            checks += _compared(trial, job, found, device, noise, notes)
            other_kl = {f"{IN_VLLM}, in {found['dtype']}": _kl(trial, job)}
            trial.examine(VllmRunner(trial, target, vllm, found))
            facts["sample"] = {"prompt": SAMPLE_PROMPT, "text": trial.tokenizer.decode(found["new"])}
    runtime = str(vllm) if job["runs"] else f"vLLM {vllm.version}'s loader, and {own_runtime.NAME}"
    notes += [] if "error" in found else _limits(trial, target, vllm, job)
    return Outcome(runtime, checks, facts, notes, emulated=not vllm.device, other_kl=other_kl)


def _is_target(vllm: Installation, target: TargetSettings) -> bool:
    return target.device.lower() in str(vllm.device).lower().replace(" ", "")


def _loading(job: Json, found: Json) -> Check:
    name = "vLLM" if job["runs"] or job["ranks"] == 1 else f"vLLM, rank {job['ranks']} of {job['ranks']}"
    if "error" in found:
        return Check(name, False, f"the runtime failed: {one_line(ValueError(found['error']))}")
    counts = ", ".join(f"{count} by {kernel}" for kernel, count in Counter(found["kernels"].values()).most_common())
    return Check(name, bool(counts), f"it finds every tensor, and takes its quantized layers: {counts or 'none'}")


def _tokenizer_check(trial: Trial, found: list[list[int]], notes: list[str]) -> Check:
    """vLLM takes transformers' class, which can split a text otherwise than the source's own file says."""
    name, of_class = "vLLM's tokenizer", AutoTokenizer.from_pretrained(trial.build, trust_remote_code=False)
    differing = {own: ids for own, ids in zip(PROBES, found, strict=True) if ids != trial.tokenizer(own).input_ids}
    if wrong := [own for own, ids in differing.items() if ids != of_class(own).input_ids]:
        return Check(name, False, f"it differs on {wrong[0]!r}")
    if differing:
        notes.append(
            f"in vLLM, as in transformers, {type(of_class).__name__} splits some texts otherwise than tokenizer.json "
            "says. It does so for the source too."
        )
    return Check(name, True, f"the source's ids on {len(PROBES)} probes")


def _kl(trial: Trial, job: Json) -> float:
    scores = Scores()
    for index, tokens in enumerate(trial.tokens[:, : len(trial.sample)]):
        scores.add(tokens, trial.source(index)[: len(tokens)], logits_in(job, index))
    return scores.kl


def _compared(trial: Trial, job: Json, found: Json, device: str, noise: Array, notes: list[str]) -> list[Check]:
    return [
        _tokenizer_check(trial, found["probes"], notes),
        own_runtime.within_noise("vLLM's logits", trial, trial.expected, logits_in(job, 0), noise),
        replace(own_runtime.judged(trial, device, job["prompt"], found["new"], noise), name="vLLM's generation"),
    ]


def _limits(trial: Trial, target: TargetSettings, vllm: Installation, job: Json) -> list[str]:
    notes = []
    if not job["runs"]:
        notes.append("vLLM loaded the build and did not run it: this model needs kernels that have no stand-in.")
    elif not vllm.device:
        notes.append(_STAND_INS.format(device=target.device))
    if job["ranks"] < target.tp:
        notes.append(f"vLLM ran on one rank, and not on {target.tp}.")
    if trial.model.source.tensor_map.towers:
        notes.append("the vision part was not loaded in vLLM, which ran the language model alone.")
    return notes
