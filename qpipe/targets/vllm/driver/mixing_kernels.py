"""Attention and the recurrences over vLLM's caches, for one request at a time. The names are `vllm._cpu_ops`'s."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend

from .layers import to_fp8


def take_any_shape() -> None:
    """The limits of the CPU's kernels are not the target's."""
    for backend in (cpu_attn.CPUAttentionBackend, CPUMLABackend, MLACommonBackend):
        backend.get_supported_head_sizes = classmethod(lambda _: [])
    cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = classmethod(lambda *_: True)
    cpu_attn._get_attn_isa = lambda *_: "vec"


def cpu_attn_get_scheduler_metadata(**_: Any) -> None:
    pass


def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, isa: str, **named: Any
) -> None:
    """A cache is [blocks, heads, places, width]. One of bytes is FP8."""
    for new, cache, scale in ((key, keys, named["k_scale"]), (value, values, named["v_scale"])):
        if cache.itemsize == 1:
            new = to_fp8(new.float() / scale).to(torch.float8_e4m3fn).view(cache.dtype)
        cache[slots // cache.shape[2], :, slots % cache.shape[2]] = new[: len(slots)]


def _cached(cache: Tensor, blocks: Tensor, length: int, heads: int, scale: float) -> Tensor:
    """[heads, length, width]"""
    found = cache[blocks[: -(-length // cache.shape[2])]].transpose(0, 1).flatten(1, 2)[:, :length]
    found = found.view(torch.float8_e4m3fn).float() * scale if cache.itemsize == 1 else found.float()
    return found.repeat_interleave(heads // len(found), 0)


def cpu_attention_with_kv_cache(
    query: Tensor, output: Tensor, block_table: Tensor, seq_lens: Tensor, **own: Any
) -> None:
    count, heads, length = len(query), query.shape[1], int(seq_lens[0])
    keys, values = (
        _cached(own[f"{name}_cache"], block_table[0], length, heads, own[f"{name[0]}_scale"])
        for name in ("key", "value")
    )
    scores = query.float().transpose(0, 1) @ keys.mT * own["scale"]
    back = torch.arange(length - count, length)[:, None] - torch.arange(length)
    if cap := own["softcap"]:
        scores = cap * torch.tanh(scores / cap)
    if own["alibi_slopes"] is not None:
        scores = scores - own["alibi_slopes"].view(-1, 1, 1) * back
    window = own["sliding_window"] if own["sliding_window"] > 0 else length
    scores = torch.where((back >= 0) & (back < window), scores, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if own["s_aux"] is not None:  # a sink takes its share
        total = torch.logaddexp(total, own["s_aux"].float().view(-1, 1, 1))
    output.copy_(((scores - total).exp() @ values.nan_to_num()).transpose(0, 1))


def mla_decode_kvcache_cpu(
    out: Tensor, query: Tensor, cache: Tensor, scale: float, blocks: Tensor, lengths: Any
) -> None:
    latent = _cached(cache[:, None], blocks[0], int(lengths[0]), 1, 1)[0]
    out.copy_((query.float() @ latent.T * scale).softmax(-1) @ latent[:, : out.shape[-1]])


def causal_conv1d_update_cpu_vec(
    x: Tensor, states: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, places: Tensor, *_: Any
) -> Tensor:
    state = states[int(places.flatten()[0]), :, : weight.shape[-1] - 1]
    window = torch.cat([state.float(), x.float().view(-1, 1)], 1)
    state.copy_(window[:, 1:])
    found = (window * weight.flatten(1)).sum(1) + (0 if bias is None else bias)
    return (functional.silu(found) if activation else found).to(x.dtype).view(x.shape)


def _scan_step(state: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Any, gate: Any) -> Tensor:
    """Mamba's. `state` is [heads, width, size], and `b` and `c` [groups, size]."""
    b, c = (own.float().repeat_interleave(len(state) // len(own), 0)[:, None] for own in (b, c))
    state.copy_(new := state * (dt[..., None] * a).exp() + (dt * x)[..., None] * b)
    found = (new * c).sum(-1) + (0 if skip is None else skip.reshape(len(x), -1) * x)
    return found if gate is None else found * functional.silu(gate.float())


def mamba_chunk_scan_fwd_cpu(
    out: Tensor, states: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Any, gate: Any, _: Any
) -> None:
    for at in range(len(x)):
        own = (x[at].float(), dt[at, :, None], a.view(-1, 1, 1), b[at], c[at], skip, None if gate is None else gate[at])
        out[at] = _scan_step(states[0], *own)


def selective_state_update_cpu(
    states: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, *rest: Any
) -> None:
    skip, gate, dt_bias, has_softplus, places, _, _, out, *_ = rest
    dt = dt[0].float() + (0 if dt_bias is None else dt_bias)
    own = (functional.softplus(dt) if has_softplus else dt, a, b[0], c[0], skip, None if gate is None else gate[0])
    out[0] = _scan_step(states[int(places.flatten()[0])], x[0].float(), *own)


def fused_gdn_gating_cpu(A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    return (-A_log.float().exp() * functional.softplus(a.float() + dt_bias))[None], b.float().sigmoid()[None]


def _delta_rule(state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    """The gated one. `state` is [heads, key width, value width], and the others start with [1, tokens, heads]."""
    units = (own[0].float() * (own[0].float().square().sum(-1, keepdim=True) + 1e-6).rsqrt() for own in (query, key))
    queries, keys = (own.repeat_interleave(len(state) // own.shape[1], 1)[:, :, None] for own in units)
    kept, found = state.float(), torch.empty_like(value)
    for at in range(len(keys)):
        kept = kept * decay[0, at].exp().view(-1, 1, 1)
        kept = kept + keys[at].mT @ ((value[0, at, :, None] - keys[at] @ kept) * beta[0, at].view(-1, 1, 1))
        found[0, at] = (queries[at] @ kept)[:, 0] * key.shape[-1] ** -0.5
    state.copy_(kept)
    return found


def chunk_gated_delta_rule_cpu(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **own: Any) -> Any:
    return _delta_rule(own["initial_state"][int(own["initial_state_indices"][0])], query, key, value, g, beta), None


def fused_sigmoid_gating_delta_rule_update_cpu(q: Tensor, k: Tensor, v: Tensor, **own: Any) -> Tensor:
    state = own["initial_state_source"][int(own["initial_state_indices"][0])]
    return _delta_rule(state, q, k, v, *fused_gdn_gating_cpu(own["A_log"], own["a"], own["b"], own["dt_bias"]))
