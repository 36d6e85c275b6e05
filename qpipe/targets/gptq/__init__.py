"""GPTQ checkpoints."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from qpipe.errors import Findings
from qpipe.formats import Format
from qpipe.solver.store import QuantizedModel
from qpipe.targets._transformers import accepts
from qpipe.targets._transformers.outside import Loader, gptqmodel_obstacle, needs_gptqmodel_load
from qpipe.targets._transformers.runtimes import VLLM
from qpipe.targets._transformers.target import TransformersLayout, TransformersTarget
from qpipe.targets.base import Loading, Request, check_device

FAILING = ("ctrl", "reformer", "xlm", "xlnet", "zamba2")


class GptqLayout(TransformersLayout):
    multiples = (32, 32)
    groups_at_8_bits = True

    def nbytes(self, fmt: Format, shape: tuple[int, ...]) -> int:
        """With the group of each input."""
        return accepts.with_zero_points(fmt).nbytes(shape) + 4 * shape[1]


class Gptq(TransformersTarget):
    layout = GptqLayout()
    layout_name = "gptq"
    keys = ("gptq_v2",)
    loader = Loader(("gptqmodel", "optimum"), "gptq", partial(gptqmodel_obstacle, FAILING), in_float32=False)

    def check(self, request: Request, findings: Findings) -> None:
        quant, info, formats = request.settings.quant, request.info, request.formats
        check_device(self.settings.device, accepts.DEVICES, findings)
        accepts.check_recipe(quant, "GPTQ", findings)
        accepts.refuse_mixing(quant, "GPTQ", findings)
        if quant.activation_bits or quant.has_ranges or quant.dynamic or quant.fp4:
            fix = "set target=compressed_tensors or tensorrt_llm."
            findings.refuse("GPTQ holds integer weights and nothing else.", fix)
        if not info or formats is None:
            return
        accepts.check_fused(info, formats, quant, findings)
        accepts.check_widths(info, formats, self.layout.multiples, "GPTQ", findings)
        accepts.check_groups(formats, "GPTQ", findings)
        self.loader.note(info, formats, request.settings, findings)
        if not (quant.symmetric or self.settings.gptq_v2 or needs_gptqmodel_load(info)):
            findings.note(
                "GPTQModel.load takes zero points from other tools only with target.gptq_v2=true; "
                "transformers takes both."
            )

    def runtimes(self, request: Request) -> dict[str, Loading]:
        quant = request.settings.quant
        refused = {VLLM: Loading(False, "it takes GPTQ only with symmetric weights of 4 or 8 bits")}
        return super().runtimes(request) | ({} if quant.symmetric and quant.bits in (4, 8) else refused)

    def export(self, model: QuantizedModel, folder: Path, saved: Callable[[Path], None]) -> None:
        from qpipe.targets.gptq.writer import write_build

        write_build(model, folder, self.settings.gptq_v2, saved)


TARGET = Gptq
