"""`quant.max_time` -> the effort and the samples that fit it here. A build records those, and is rebuilt from them."""

import math
from dataclasses import replace

from qpipe.config.schema import Settings, SolverSettings
from qpipe.errors import Findings
from qpipe.model.info import ModelInfo
from qpipe.plan.recipe import SOLVERS, method_name
from qpipe.plan.texts import at_normal_effort, calibration_size
from qpipe.solver.costs import comparison_seconds
from qpipe.solver.methods import Cost, Method, load_method, method_modules
from qpipe.support import machine, units

_MARGIN = 1.3  # how far the estimates may be off
_LONG = 3600
# From the least error to the most: an effort, and a share of its samples.
_LADDER = (("high", 1), ("high", 1 / 2), ("normal", 1), ("normal", 1 / 2), ("normal", 1 / 4), ("fast", 1))


def with_normal(high: Cost, method: Method, settings: Settings, info: ModelInfo) -> Cost:
    """At high effort the normal build is made first, and both are scored."""
    normal, threads = at_normal_effort(settings), settings.threads or machine.cores()
    first = method.cost(info, normal.quant, math.prod(calibration_size(normal, info)), threads)
    seconds = (
        high.seconds + first.seconds + comparison_seconds(info, threads, bool(method.options(normal.quant)["gpu"]))
    )
    return replace(high, seconds=seconds, disk=high.disk + info.parameters * (settings.quant.bits or 8) / 7)


def solver_seconds(settings: Settings, info: ModelInfo) -> float:
    quant, tokens = settings.quant, math.prod(calibration_size(settings, info))
    method = load_method(method_modules()[method_name(quant)])
    cost = method.cost(info, quant, tokens, settings.threads or machine.cores())
    return (with_normal(cost, method, settings, info) if quant.effort == "high" else cost).seconds


def _at(settings: Settings, info: ModelInfo, effort: str, share: float) -> Settings:
    own = replace(settings, quant=replace(settings.quant, effort=effort, max_time=None))
    samples = settings.calib.samples or max(1, int(share * calibration_size(own, info)[0]))
    return replace(own, calib=replace(own.calib, samples=samples))


def within_time(settings: Settings, info: ModelInfo, findings: Findings) -> Settings:
    quant = settings.quant
    limit = units.parse_duration(quant.max_time or "")
    if not limit or method_name(quant) not in SOLVERS:  # `check_recipe` refuses those
        return settings
    for own in (_at(settings, info, *step) for step in _LADDER):
        if (needed := _MARGIN * solver_seconds(own, info)) <= limit:
            chosen = f"quant.effort={own.quant.effort} calib.samples={own.calib.samples}"
            findings.note(f"quant.max_time={quant.max_time} allows {chosen} on this machine.")
            return own
    least = "quant.max_time=" + (f"{int(needed) + 1}s" if needed < 300 else f"{int(needed // 60) + 1}m")
    if quant.method != "auto" or quant.has_budget or quant.solver != SolverSettings():
        findings.refuse(
            f"quant.max_time={quant.max_time} is too short for the solver on this machine.", f"set {least}."
        )
        return settings
    findings.note(f"WARNING: the weights are rounded without data, at a higher error: the solver needs {least} here.")
    return replace(settings, quant=replace(quant, method="rtn", max_time=None))


def note_long_run(settings: Settings, info: ModelInfo, seconds: dict[str, float], findings: Findings) -> None:
    quant, total = settings.quant, sum(seconds.values())
    if total < _LONG or "quantize" not in seconds or method_name(quant) not in SOLVERS:
        return
    if quant.effort == "fast":
        findings.note("quant.method=rtn needs no data, and takes minutes.")
        return
    fast = replace(settings, quant=replace(quant, effort="fast"), calib=replace(settings.calib, samples=None))
    shorter = units.duration(total - seconds["quantize"] + solver_seconds(fast, info))
    also = " and the default calib.samples" * bool(settings.calib.samples)
    findings.note(f"with quant.effort=fast{also} this run would take about {shorter}; quant.max_time sets a limit.")
