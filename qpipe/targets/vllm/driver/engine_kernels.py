"""The engine's bookkeeping, for one request at a time. The names and arguments are those of `vllm._cpu_ops`."""

from typing import Any

import torch
from torch import Tensor


def _span(requests: Tensor, starts: Tensor, done: Tensor) -> tuple[int, int, int]:
    """The request's number, and the first and the end of its tokens in this step."""
    (request,) = requests.tolist()
    return request, int(done[request]), int(done[request] + starts[1])


def gather_block_table_cpu(table: Tensor, out: Tensor, requests: Tensor, blocks: Tensor, rows: int) -> None:
    out[: len(requests)] = table[requests]
    out[len(requests) : rows] = 0


def compute_slot_mapping_cpu(
    table: Tensor, out: Tensor, requests: Tensor, starts: Tensor, positions: Tensor, size: int, enabled: bool, pad: int
) -> None:
    places = positions[: starts[1]]
    out.fill_(pad)
    if enabled:
        out[: len(places)] = table[requests[0], places // size] * size + places % size


def prepare_prefill_inputs_cpu(
    out: Tensor, ahead: Tensor, requests: Tensor, starts: Tensor, tokens: Tensor, lengths: Tensor, done: Tensor
) -> None:
    request, first, end = _span(requests, starts, done)
    out[: end - first] = tokens[request, first:end]


def get_prompt_logprobs_token_ids_cpu(
    count: int, starts: Tensor, requests: Tensor, done: Tensor, tokens: Tensor
) -> Any:
    request, first, end = _span(requests, starts, done)
    return tokens[request, first + 1 : end + 1].long()


def prepare_pos_seq_lens_cpu(
    requests: Tensor, starts: Tensor, done: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    _, first, end = _span(requests, starts, done)
    positions[: end - first] = torch.arange(first, end)
    lengths.zero_()[0] = end


def prepare_mrope_positions_cpu(
    out: Tensor, prefill: Tensor, delta: Tensor, requests: Tensor, starts: Tensor, lengths: Tensor, done: Tensor
) -> None:
    """Text has the same position on every axis."""
    _, first, end = _span(requests, starts, done)
    out[:, : end - first] = torch.arange(first, end)


def combine_sampled_and_draft_tokens_cpu(
    out: Tensor, requests: Tensor, last: Tensor, starts: Tensor, lengths: Tensor, prompt_lengths: Tensor, *_: Any
) -> Tensor:
    """The row whose logits are wanted."""
    if lengths[0] > prompt_lengths[requests[0]]:
        out[0] = last[requests[0]]
    return starts[1:2].long() - 1


def post_update_cpu(
    requests: Tensor,
    done: Tensor,
    last: Tensor,
    counts: Tensor | None,
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    starts: Tensor,
    tokens: Tensor,
    totals: Tensor,
) -> None:
    request, _, done[requests] = _span(requests, starts, done)
    if num_sampled[0]:
        last[request] = tokens[request, totals[request]] = token = int(sampled[0, 0])
        totals[request] += 1
        if counts is not None:
            counts[request, token] += 1


def gumbel_sample_cpu(logits: Tensor, requests: Tensor, temperatures: Tensor, *_: Any) -> Tensor:
    if temperatures[requests].any():
        raise NotImplementedError("the stand-ins choose tokens at temperature 0 only")
    return logits.argmax(-1)
