"""Greedy tokens from a transformers model and its own cache, whatever its settings for generation are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import GenerationConfig


@contextmanager
def generating_with(model: Any, config: Any) -> Iterator[None]:
    """`generate` would take from the model's own settings all that it is not given."""
    own = model.generation_config
    config.update(do_sample=False, use_cache=own.use_cache)
    model.generation_config = config
    try:
        yield
    finally:
        model.generation_config = own


def greedy_tokens(model: Any, prompt: list[int], count: int, on_token: Callable[[], None] = lambda: None) -> list[int]:
    """No token ends it. `on_token` is called as each one's logits are there."""

    def watch(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not scores.is_cpu:
            torch.accelerator.synchronize()
        on_token()
        return scores

    ids = torch.tensor([prompt], device=model.device)
    with generating_with(model, GenerationConfig(max_new_tokens=count)):
        whole = model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=[watch])
    return whole[0, len(prompt) :].tolist()
