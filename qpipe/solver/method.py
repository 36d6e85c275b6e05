"""What the solver's methods share: their settings, checks and estimates. Each method is one `Solver`."""

from dataclasses import asdict, dataclass, replace

from qpipe.config.schema import QuantSettings
from qpipe.errors import Findings
from qpipe.formats.fp8 import TILE
from qpipe.model.info import ModelInfo
from qpipe.solver.costs import solver_cost
from qpipe.solver.methods import Cost, Needs, Task
from qpipe.solver.techniques import Techniques
from qpipe.support.files import Json
from qpipe.support.gpu import Gpu, find_gpu

LIBRARIES = ("numba", "torch", "transformers", "gguf")
_PLACING = ("device", "processes")


def _gpu(quant: QuantSettings) -> str | None:
    return None if quant.solver.device == "cpu" or not isinstance(found := find_gpu(), Gpu) else found.name


@dataclass(frozen=True)
class Solver:
    name: str
    defaults: Techniques

    def _techniques(self, quant: QuantSettings) -> Techniques:
        asked = {key: value for key, value in asdict(quant.solver).items() if key not in _PLACING and value is not None}
        by_effort = {"fast": 0, "normal": self.defaults.correction, "high": float(self.defaults.correction > 0)}
        use = replace(self.defaults, correction=by_effort[quant.effort], trials=quant.effort != "fast")
        use = replace(use, **{"guidance": quant.effort == "high", **asked})
        use = replace(use, search=False, balance=False) if quant.fp8 else use
        return replace(use, correction=float(use.correction * use.feedback), guidance=use.guidance and use.feedback)

    def check(self, quant: QuantSettings, findings: Findings) -> None:
        if quant.bits is None:
            cause = f"quant.method={self.name} has nothing to do: the recipe keeps floats."
            findings.refuse(cause, "remove quant.method.")
        if quant.activation_bits:
            cause = f"quant.method={self.name} solves weights only, and quant={quant.name} has 8-bit activations."
            findings.refuse(cause, "set quant.method=smoothquant.")
        if quant.fp8 and (quant.solver.search or quant.solver.balance or not self._techniques(quant).feedback):
            cause = "FP8's scales are fixed beforehand, so the solver has no scales to search or to fold."
            findings.refuse(cause, "use quant.method=gptq, corrected or rtn, without those settings.")
        if quant.fp8 and quant.group_size == TILE:
            cause = f"quant={quant.name} has a scale for {TILE} rows together, and the solver rounds rows apart."
            findings.refuse(cause, f"remove quant.method, or use quant=fp8_dynamic with quant.method={self.name}.")
        for key in ("correction", "guidance"):
            if getattr(quant.solver, key) and not self._techniques(quant).feedback:
                cause = f"quant.solver.{key} works through the error compensation."
                findings.refuse(cause, "set quant.solver.feedback=true.")
        if quant.solver.device == "cuda" and not isinstance(reason := find_gpu(), Gpu):
            findings.refuse(f"quant.solver.device=cuda cannot apply: {reason}.", "set quant.solver.device=cpu.")
        if _gpu(quant) and isinstance(found := find_gpu(), Gpu):
            findings.note(f"the solver runs on {found.name}; quant.solver.device=cpu keeps it on the CPU.")
            if quant.solver.processes > found.count:
                cause = (
                    f"quant.solver.processes={quant.solver.processes} needs a GPU each, and {found.count} can be seen."
                )
                findings.refuse(cause, f"set quant.solver.processes={found.count}.")
            elif quant.solver.processes == 1 < found.count:
                findings.note(f"quant.solver.processes={found.count} would share the samples among all the GPUs.")

    def options(self, quant: QuantSettings) -> Json:
        placing = {"gpu": _gpu(quant), "processes": quant.solver.processes}
        return {"ratio": quant.ratio, "techniques": asdict(self._techniques(quant)), **placing}

    def needs(self, quant: QuantSettings) -> Needs:
        return "tokens"

    def cost(self, info: ModelInfo, quant: QuantSettings, tokens: int, threads: int) -> Cost:
        return solver_cost(info, self._techniques(quant), tokens, threads, bool(_gpu(quant)), quant.has_budget)

    def run(self, task: Task) -> None:
        from qpipe.solver.driver import run_solver

        run_solver(task)
