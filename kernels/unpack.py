"""Packed words to weights, inside a kernel. Its torch twin is `packing.dequantize`."""

import torch
import triton
import triton.language as tl

from qpipe.kernels import device, packing

INTERPRETED = tl.constexpr(device.INTERPRETED)
CHUNK = tl.constexpr(packing.CHUNK)


@triton.constexpr_function
def _spread_ptx(bits: int, brain: bool) -> str:
    """Two words to one pair of `code + offset` for each place in a word. No conversion instruction is used."""
    places = 16 // bits
    exponent = "0x43004300" if brain else "0x64006400"  # 128 and 1024, where the last mantissa bit counts 1
    lines = []
    for place in range(places):
        lines.append(f"shr.u32 word, ${places}, {place * bits};")
        if brain and bits == 8:  # 7 mantissa bits: take 128 + the low seven, less 128 or 256 for the top one
            lines.append(f"lop3.b32 low, word, 0x007F007F, {exponent}, 0xEA;")  # (a & b) | c
            lines.append(f"lop3.b32 top, word, 0x00800080, {exponent}, 0xAE;")  # (~a & b) | c
            lines.append(f"mov.b32 word, 0xBF80BF80; fma.rn.bf16x2 ${place}, top, word, low;")
        else:
            lines.append(f"lop3.b32 ${place}, word, {(2**bits - 1) * 0x10001}, {exponent}, 0xEA;")
    return "{ .reg .b32 word, low, top; " + " ".join(lines) + " }"


@triton.constexpr_function
def _scale_ptx(brain: bool) -> str:
    """(value + shift) * scale on a pair. The sum is exact, so a weight is rounded once."""
    if not brain:
        return "{ .reg .b32 steps; add.f16x2 steps, $1, $2; mul.f16x2 $0, steps, $3; }"
    return (  # before sm_90, fma is the only arithmetic on bfloat16
        "{ .reg .b32 steps, one, zero; mov.b32 one, 0x3F803F80; mov.b32 zero, 0x80008000; "
        "fma.rn.bf16x2 steps, $1, one, $2; fma.rn.bf16x2 $0, steps, $3, zero; }"
    )


@triton.constexpr_function
def _code_offset(bits: int, brain: bool) -> int:
    return packing.CODE_OFFSETS[torch.bfloat16 if brain else torch.float16, bits]


@triton.jit
def _spread(words: tl.tensor, BITS: tl.constexpr, BRAIN: tl.constexpr) -> tl.tensor:
    """[rows, words] to [rows, 128]: bare codes in the interpreter, and on a GPU the bits of `code + offset`."""
    if BITS == 4:
        if INTERPRETED:
            a, b, c, d = words & 15, (words >> 4) & 15, (words >> 8) & 15, (words >> 12) & 15
        else:
            a, b, c, d = tl.inline_asm_elementwise(
                _spread_ptx(4, BRAIN), "=r,=r,=r,=r,r", [words], (tl.int16, tl.int16, tl.int16, tl.int16), True, 2
            )
        codes = tl.join(tl.join(a, c), tl.join(b, d)).permute(0, 2, 3, 1)
    else:
        if INTERPRETED:
            a, b = words & 255, (words >> 8) & 255
        else:
            a, b = tl.inline_asm_elementwise(_spread_ptx(8, BRAIN), "=r,=r,r", [words], (tl.int16, tl.int16), True, 2)
        codes = tl.join(a, b).permute(0, 2, 1)
    return codes.reshape(words.shape[0], CHUNK)


@triton.jit
def unpack_chunk(words: tl.tensor, grids: tl.tensor, BITS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Weights [rows, 128] from a chunk's words, and its grids [rows, spans]: one for each equal span of inputs.

    Keep to loads, constants, views and elementwise steps. Triton then reads the words straight into the tensor
    cores' layout; anything else, even a scalar argument, sends the weights through shared memory.
    """
    BRAIN: tl.constexpr = tl.bfloat16 == DTYPE
    codes = _spread(words, BITS, BRAIN).reshape(grids.shape[0], grids.shape[1], CHUNK // grids.shape[1])
    scales = grids.to(tl.int16).to(DTYPE, bitcast=True)[:, :, None]
    shifts = (grids >> 16).to(tl.int16).to(DTYPE, bitcast=True)[:, :, None]
    if INTERPRETED:  # it has no PTX, and no arithmetic on bfloat16
        weights = (codes.to(tl.float32) + _code_offset(BITS, BRAIN) + shifts.to(tl.float32)) * scales.to(tl.float32)
    else:
        pairs = tl.inline_asm_elementwise(_scale_ptx(BRAIN), "=r,r,r,r", [codes, shifts, scales], tl.int16, True, 2)
        weights = pairs.to(DTYPE, bitcast=True)
    return weights.reshape(grids.shape[0], CHUNK)
