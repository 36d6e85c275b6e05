"""One block's attention over one window, in torch: positions, the mask and the scores."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from qpipe.arch.rope import alibi_slopes, frequencies, paired_order
from qpipe.arch.spec import Layer, ModelSpec


class Attention:
    """For a window of `length` tokens, or its first part. It keeps no KV cache, so calls are independent."""

    def __init__(self, spec: ModelSpec, layer: Layer, length: int, device: torch.device | str) -> None:
        self._spec, self._scale, positions = spec, layer.attention_scale, torch.arange(length)
        if layer.rope:
            rope = frequencies(layer.rope, spec.rotary_dim)
            inverse = rope.inverse if rope.long_inverse is None or length <= rope.switch_at else rope.long_inverse
            angles = positions[:, None] * torch.tensor(inverse, dtype=torch.float32).repeat(2)
            self._cos, self._sin = ((wave * rope.gain).to(device) for wave in (angles.cos(), angles.sin()))
        self.cached: Callable[[str, Tensor], Tensor] = lambda _, heads: heads  # "k" or "v", as a KV cache gives it back
        self._mask: Tensor | None = None  # plain causal
        if (layer.window or length) < length or spec.attention_cap or spec.positions == "alibi":
            behind = (positions[:, None] - positions)[None, None]
            bias = torch.zeros(behind.shape)
            if spec.positions == "alibi":
                bias = -behind * torch.tensor(alibi_slopes(spec.num_heads) * spec.alibi_scale).float()[:, None, None]
            self._mask = bias.masked_fill((behind < 0) | (behind >= (layer.window or length)), -torch.inf).to(device)

    def split(self, fused: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        widths = self._spec.qkv_widths
        runs = fused.unflatten(1, (self._spec.qkv_groups, -1)).split(list(widths.values()), 2)
        parts = dict(zip(widths, runs, strict=True))
        return parts["q"].flatten(1), parts["k"].flatten(1), parts["v"].flatten(1)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[tokens, heads, size] each -> [tokens, heads * size]"""
        length, cap = len(query), self._spec.attention_cap
        query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))
        query, key, value = self._rotated(query), self.cached("k", self._rotated(key)), self.cached("v", value)
        mask = None if self._mask is None else self._mask[..., :length, :length]
        if cap and mask is not None:
            key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
            attended = ((query @ key.mT * (self._scale / cap)).tanh() * cap + mask).softmax(-1) @ value
        else:
            attended = scaled_dot_product_attention(
                query, key, value, mask, is_causal=mask is None, scale=self._scale, enable_gqa=True
            )
        return attended[0].transpose(0, 1).flatten(1)

    def _rotated(self, heads: Tensor) -> Tensor:
        size, length = self._spec.rotary_dim, heads.shape[2]
        if not size:
            return heads
        if self._spec.rotary_pairs:
            heads = heads[..., torch.from_numpy(paired_order(size, heads.shape[3]))]
        first, second = heads[..., :size].chunk(2, -1)
        turned = heads[..., :size] * self._cos[:length] + torch.cat([-second, first], -1) * self._sin[:length]
        return turned if size == heads.shape[3] else torch.cat([turned, heads[..., size:]], -1)
