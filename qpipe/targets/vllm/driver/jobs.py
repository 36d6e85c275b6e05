"""What is asked of vLLM. `run` is the same with its own kernels and with stand-ins."""

import time
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import save_file
from vllm import LLM, EngineArgs, SamplingParams
from vllm.model_executor.model_loader import DefaultModelLoader

Json = dict[str, Any]


def _is_optional(model: Any, name: str) -> bool:
    """vLLM makes room for experts' biases, and for NVFP4's input scales where the inputs stay float."""
    owner, _, last = name.rpartition(".")
    method = getattr(model.get_submodule(owner), "quant_method", None)
    is_unused = "input" in last and (getattr(method, "use_a16", False) or model.get_parameter(name).isnan().all())
    return is_unused or last in ("w13_bias", "w2_bias")


def look_for_missing_tensors() -> None:
    """vLLM does not in a quantized build, and leaves them unset."""
    check = DefaultModelLoader.track_weights_loading

    def track(loader: Any, model: Any, loaded: set[str] | None, *others: Any, **named: Any) -> None:
        every = dict(model.named_parameters(remove_duplicate=False))
        filled = {id(every[name]) for name in loaded or () if name in every}  # one can have several names
        known = {name for name, own in every.items() if id(own) in filled or _is_optional(model, name)}
        check(loader, model, loaded and loaded | known, *others, **named)

    DefaultModelLoader.track_weights_loading = track


def _options(job: Json) -> Json:
    return {
        "model": job["build"],
        "max_model_len": job["length"],
        "max_num_batched_tokens": max(job["length"], 256),
        "max_num_seqs": 1,
        "kv_cache_memory_bytes": job["cache_bytes"],
        "enable_prefix_caching": False,
        "language_model_only": True,
        "trust_remote_code": job["trusted"],
        "model_loader_extra_config": {"enable_weights_track": True},
        "tensor_parallel_size": job["ranks"],
    }


def kernel_of(layer: Any) -> str | None:
    """None for a float layer."""
    method = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
    if method is None or "Unquantized" in type(method).__name__:
        return None
    if experts := getattr(method, "experts_cls", None):
        return experts.__name__
    found = (type(own).__name__ for own in vars(method).values() if type(own).__name__.endswith("Kernel"))
    return next(found, type(method).__name__ if hasattr(layer, "input_size") else None)


def _kernels(model: Any) -> dict[str, str]:
    return {name: kernel for name, layer in model.named_modules() if (kernel := kernel_of(layer))}


def _listen(model: Any) -> None:
    """vLLM's API gives a whole distribution only as a Python object a token, which is too slow."""
    compute, model.heard = model.compute_logits, []

    def compute_logits(*arguments: Any) -> Any:
        if (logits := compute(*arguments)) is not None:
            model.heard.append(logits.to("cpu", copy=True))
        return logits

    model.compute_logits = compute_logits


def _take_heard(model: Any) -> list[torch.Tensor]:
    heard, model.heard = model.heard, []
    return heard


def _logits(llm: Any, tokens: list[int]) -> torch.Tensor:
    asked = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
    (answer,) = llm.generate({"prompt_token_ids": tokens}, asked, use_tqdm=False)
    _, *parts = llm.apply_model(_take_heard)[0]  # the first call is for the new token
    logits = torch.cat(parts)
    told = torch.tensor([own[token].logprob for own, token in zip(answer.prompt_logprobs[1:], tokens[1:], strict=True)])
    heard = -torch.nn.functional.cross_entropy(logits[:-1].float(), torch.tensor(tokens[1:]), reduction="none")
    if len(logits) != len(tokens) or not torch.allclose(told, heard, atol=0.01, equal_nan=True):
        raise RuntimeError("the logits of its model are not those behind its prompt_logprobs")
    return logits


def _greedy(llm: Any, prompt: Any, count: int) -> Any:
    asked = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
    return llm.generate(prompt, asked, use_tqdm=False)[0]


def _stops(llm: Any) -> list[int]:
    declared = llm.model_config.try_get_generation_config().get("eos_token_id")
    listed = [*(declared if isinstance(declared, list) else [declared]), llm.get_tokenizer().eos_token_id]
    return [own for own in listed if own is not None]


def _answer(llm: Any, question: Json) -> list[int] | str:
    """The tokens, or why there are none."""
    penalty = 1.0 if question["is_plain"] else llm.get_default_sampling_params().repetition_penalty
    asked = SamplingParams(
        temperature=0, max_tokens=question["limit"], repetition_penalty=penalty, stop=question["until"]
    )
    try:
        if question["messages"]:
            (found,) = llm.chat(question["messages"], asked, tools=question["tools"] or None, use_tqdm=False)
        else:
            (found,) = llm.generate(question["text"], asked, use_tqdm=False)
    except ValueError as error:  # of the template
        return str(error)[:280]
    return list(found.outputs[0].token_ids)


def _likelihoods(llm: Any, pairs: list[list[list[int]]]) -> list[tuple[float, bool]]:
    asked = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
    answers = llm.generate([{"prompt_token_ids": context + rest} for context, rest in pairs], asked, use_tqdm=False)
    steps = (
        [own[token] for own, token in zip(answer.prompt_logprobs[len(context) :], rest, strict=True)]
        for answer, (context, rest) in zip(answers, pairs, strict=True)
    )
    return [(sum(own.logprob for own in found), all(own.rank == 1 for own in found)) for found in steps]


def _seconds(llm: Any, length: int, count: int) -> float:
    prompt = {"prompt_token_ids": torch.randint(len(llm.get_tokenizer()), (length,)).tolist()}
    start = time.perf_counter()
    _greedy(llm, prompt, count)
    return time.perf_counter() - start


def _memory(model: Any) -> int:
    """Of one rank."""
    is_on_gpu = next(model.parameters()).is_cuda
    return torch.cuda.max_memory_allocated() if is_on_gpu else psutil.Process().memory_info().rss


def run(job: Json, found: Json) -> None:
    """Fills `found` as it goes, so that a failure shows how far it came."""
    start = time.perf_counter()
    llm = LLM(**_options(job), enforce_eager="timed" not in job)
    found["load_seconds"], found["kernels"] = time.perf_counter() - start, llm.apply_model(_kernels)[0]
    found["dtype"] = str(llm.model_config.dtype).removeprefix("torch.")
    if timed := job.get("timed"):
        length, counts = timed["prompt_tokens"], (1, timed["new_tokens"])
        found["seconds"] = [[_seconds(llm, length, count) for count in counts] for _ in range(1 + timed["runs"])][1:]
        found["memory"] = llm.apply_model(_memory)[0]
        return
    found["probes"], found["stops"] = [llm.get_tokenizer().encode(own) for own in job.get("probes", ())], _stops(llm)
    if "prompt" in job:
        found["new"] = list(_greedy(llm, {"prompt_token_ids": job["prompt"]}, job["new_tokens"]).outputs[0].token_ids)
    found["answers"] = [_answer(llm, own) for own in job.get("questions", ())]
    found["likelihoods"] = _likelihoods(llm, job["pairs"]) if job.get("pairs") else []
    llm.apply_model(_listen)
    for index, tokens in enumerate(job.get("samples", ())):
        save_file({"logits": _logits(llm, tokens)}, Path(job["folder"], f"{index}.safetensors"))


def load(job: Json, found: Json) -> None:
    """With stand-ins only: the last rank builds its layers and reads its share of the tensors. Nothing runs."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker.workspace import init_workspace_manager

    config, ranks = EngineArgs(**_options(job), enforce_eager=True).create_engine_config(), job["ranks"]
    parallel = config.parallel_config
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        parallel.tensor_parallel_size = parallel.world_size = 1
        distributed.init_distributed_environment(1, 0, f"file://{job['folder']}/store", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        init_workspace_manager(torch.device("cpu"))
        group = distributed.get_tp_group()
        parallel.tensor_parallel_size, group.world_size, group.rank_in_group = ranks, ranks, ranks - 1
        loader = get_model_loader(config.load_config)
        model = loader.create_model(config, config.model_config)
        loader.load_weights(model, config.model_config)
    found["kernels"], found["dtype"] = _kernels(model), str(config.model_config.dtype).removeprefix("torch.")
