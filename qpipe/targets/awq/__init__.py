"""Checkpoints in AWQ's GEMM format, whatever the method that chose the codes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from qpipe.errors import Findings
from qpipe.formats import Format
from qpipe.formats.integer import as_integers
from qpipe.solver.store import QuantizedModel
from qpipe.targets._transformers import accepts
from qpipe.targets._transformers.outside import Loader, gptqmodel_obstacle
from qpipe.targets._transformers.runtimes import VLLM
from qpipe.targets._transformers.target import TransformersLayout, TransformersTarget
from qpipe.targets.base import Loading, Request, check_device

FAILING = ("openai-gpt", "reformer", "xlnet", "zamba")


class AwqLayout(TransformersLayout):
    multiples = (8, 8)

    def nbytes(self, fmt: Format, shape: tuple[int, ...]) -> int:
        return accepts.with_zero_points(fmt).nbytes(shape)


class Awq(TransformersTarget):
    layout = AwqLayout()
    layout_name = "awq"
    loader = Loader(("gptqmodel",), "awq", partial(gptqmodel_obstacle, FAILING), in_float32=False)

    def check(self, request: Request, findings: Findings) -> None:
        quant, info, formats = request.settings.quant, request.info, request.formats
        check_device(self.settings.device, accepts.DEVICES, findings)
        accepts.check_recipe(quant, "AWQ", findings)
        accepts.refuse_mixing(quant, "AWQ", findings)
        if quant.bits not in (4, None) or quant.kv_cache:
            fix = "use quant=int4_asym, or another target."
            findings.refuse("AWQ's format holds 4-bit weights and nothing else.", fix)
        if quant.fp4:
            findings.refuse("AWQ's format holds integers.", "use quant=int4_asym, or set target=compressed_tensors.")
        if info and formats is not None:
            accepts.check_fused(info, formats, quant, findings)
            accepts.check_widths(info, formats, self.layout.multiples, "AWQ", findings)
            accepts.check_groups(formats, "AWQ", findings)
            self.loader.note(info, formats, request.settings, findings)

    def runtimes(self, request: Request) -> dict[str, Loading]:
        """vLLM gives AWQ's zero points the kernels of symmetric weights."""
        symmetric = {name: replace(as_integers(fmt), symmetric=True) for name, fmt in (request.formats or {}).items()}
        return super().runtimes(request) | {VLLM: super().runtimes(replace(request, formats=dict(symmetric)))[VLLM]}

    def export(self, model: QuantizedModel, folder: Path, saved: Callable[[Path], None]) -> None:
        from qpipe.targets.awq.writer import write_build

        write_build(model, folder, saved)


TARGET = Awq
