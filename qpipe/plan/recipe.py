"""Which settings a recipe reads, and which method solves it."""

from dataclasses import fields, replace
from functools import reduce
from typing import Any

from qpipe.config.schema import CalibSettings, QuantSettings, Settings, SolverSettings, TargetSettings
from qpipe.errors import Findings, nearest, refusal
from qpipe.formats import PER_ROW, Fp4Format
from qpipe.formats.fp8 import TILE
from qpipe.model.info import ModelInfo
from qpipe.plan.mixes import check_mix
from qpipe.solver.methods import Method, Needs, load_method, method_modules
from qpipe.support import units
from qpipe.targets import load_target, target_class, target_names
from qpipe.targets.base import Layout, Target

_NNCF_KEYS = ("nncf.awq", "nncf.scale_estimation", "nncf.gptq")
_SOLVER_KEYS = tuple(f"solver.{field.name}" for field in fields(SolverSettings))
_OF_EVERY_TARGET = ("format", "name", "device", "symmetric_int8")
_BUDGET_KEYS = ("bits_per_weight", "max_size")
SOLVERS = ("corrected", "gptq", "awq")
_LARGEST_SOLVED = 1e9  # weights in a block: past it the solver needs tens of GB, and days on a CPU
_FOR_SOLVERS = "it is for quant.method=corrected, gptq and awq"


def method_name(quant: QuantSettings) -> str:
    if quant.method != "auto":
        return quant.method
    if quant.activation_bits or (quant.block and quant.imatrix):
        return "smoothquant" if quant.activation_bits else "imatrix"
    if quant.fp8:
        return "rtn" if quant.dynamic else "gptq"
    return "corrected" if quant.block or (quant.bits and quant.bits < 8) else "rtn"


def within_reach(quant: QuantSettings, info: ModelInfo, findings: Findings) -> QuantSettings:
    """By the shapes alone, so that every machine makes the same build."""
    is_default = quant.method == "auto" and quant.solver == SolverSettings() and not (quant.has_budget or quant.imatrix)
    is_default &= quant.effort == "normal" and quant.max_time is None
    if not (quant.block and is_default and info.block_parameters > _LARGEST_SOLVED and not info.num_experts):
        return quant
    findings.note(
        f"blocks of {info.block_parameters / 1e9:.1f} billion weights are rounded without data by default. For a lower "
        "error set quant.imatrix to a file, or quant.method=corrected and see the plan's time and memory."
    )
    return replace(quant, method="rtn")


def choose_method(quant: QuantSettings, target: Target) -> tuple[str, Method]:
    modules, name = method_modules() | target.methods, method_name(quant)
    if name == "imatrix" and name not in modules:
        raise refusal("quant.method=imatrix is for GGUF's block types.", "set target=gguf, with such a recipe.")
    if name not in modules:
        names = ["auto", *sorted(modules)]
        cause = f"quant.method={name} is not one of: {', '.join(names)}."
        raise refusal(cause, f"did you mean quant.method={nearest(name, names)}?")
    return name, load_method(modules[name])


def needs_of(method: Method, quant: QuantSettings) -> Needs:
    needs = method.needs(quant)
    return "tokens" if needs == "nothing" and quant.has_ranges else needs


def _unread_by_target(settings: TargetSettings, target: Target) -> list[str]:
    keys = [item.name for item in fields(settings) if item.name not in (*_OF_EVERY_TARGET, *target.keys)]
    return [key for key in keys if getattr(settings, key) != getattr(TargetSettings(""), key)]


def check_target_settings(settings: TargetSettings, target: Target, findings: Findings) -> None:
    for key in _unread_by_target(settings, target):
        owners = [name for name in target_names() if key in target_class(name).keys]
        cause = f"target.{key} cannot apply: it is an option of target={' or '.join(owners)}."
        findings.refuse(cause, f"remove target.{key}.")


def _value(settings: Any, key: str) -> Any:
    return reduce(getattr, key.split("."), settings)


def _unread(quant: QuantSettings, layout: Layout | None) -> dict[str, str]:
    """Keys of `quant` that differ from their defaults although the recipe cannot use them, with the reason."""
    reasons: dict[str, str] = {}
    if quant.method != "nncf":
        reasons |= dict.fromkeys(_NNCF_KEYS, "it is an option of quant.method=nncf")
    if method_name(quant) not in SOLVERS:
        reasons |= dict.fromkeys((*_SOLVER_KEYS, *_BUDGET_KEYS, "effort", "max_time"), _FOR_SOLVERS)
    elif quant.has_budget:
        reasons |= dict.fromkeys(("ratio", "all_layers"), "a budget chooses every layer's precision")
    if method_name(quant) != "imatrix":
        reasons["imatrix"] = "it is for quant.method=imatrix, with a recipe of GGUF's block types"
    if quant.block:
        keys: tuple[str, ...] = ("symmetric", "group_size", "ratio", "all_layers", *_NNCF_KEYS)
        reasons |= dict.fromkeys(keys, f"quant={quant.name} has GGUF's block types, which quant.mix chooses")
    else:
        reasons["mix"] = f"quant={quant.name} has uniform groups"
    if quant.fp4:
        reasons["group_size"] = f"{quant.fp4} has groups of {Fp4Format(quant.fp4).group_size}"
    if quant.bits == 8 and not quant.block:
        is_tiled = quant.fp8 and quant.dynamic and quant.group_size == TILE
        has_groups = layout and (layout.groups_at_any_bits or (layout.groups_at_8_bits and quant.is_weights_only))
        is_read = quant.group_size == PER_ROW or is_tiled or has_groups
        keys = ("ratio", "all_layers", *_NNCF_KEYS, *_BUDGET_KEYS, *(() if is_read else ("group_size",)))
        scope = "tile" if is_tiled else "tensor" if quant.fp8 and not quant.dynamic else "row"
        scales = "" if has_groups else f" and one scale a {scope}"
        reasons |= dict.fromkeys(keys, f"quant={quant.name} has 8 bits{scales} in every layer")
    if not quant.smoothing:
        reasons["smooth_alpha"] = "quant.smoothing is false"
    if not quant.activation_bits:
        reasons |= dict.fromkeys(
            ("smoothing", "smooth_alpha", "reduce_range"),
            f"quant={quant.name} " + ("smooths nothing" if quant.dynamic else "keeps activations float"),
        )
    if quant.bits is None:
        keys = ("symmetric", "group_size", "ratio", "all_layers", "ignored", *_NNCF_KEYS, *_BUDGET_KEYS)
        reasons |= dict.fromkeys(keys, f"quant={quant.name} keeps every weight float")
    return {key: reason for key, reason in reasons.items() if _value(quant, key) != _value(QuantSettings(), key)}


def check_recipe(quant: QuantSettings, layout: Layout | None, findings: Findings) -> None:
    for key, reason in _unread(quant, layout).items():
        other = "use quant.method=nncf with a 4-bit recipe" if key in _NNCF_KEYS else "choose a recipe that reads it"
        other = "set quant.method=corrected" if reason == _FOR_SOLVERS else other
        findings.refuse(f"quant.{key} cannot apply: {reason}.", f"remove quant.{key}, or {other}.")
    if quant.block:
        check_mix(quant, findings)
    elif quant.bits in (5, 6) and not (layout and layout.groups_at_any_bits):
        cause = f"quant.bits={quant.bits} needs a block type: uniform groups have 2, 3, 4 or 8."
        findings.refuse(cause, "did you mean quant.bits=4? GGUF has recipes such as quant=q5_k_m, and MLX takes any.")
    if quant.fp8 and (quant.bits != 8 or not quant.symmetric or quant.block or quant.activation_bits):
        findings.refuse("quant.fp8 cannot be mixed with another kind of format.", "use quant=fp8 as it is.")
    if quant.fp4 and (quant.bits != 4 or not quant.symmetric or quant.block or quant.fp8 or quant.activation_bits):
        findings.refuse("quant.fp4 cannot be mixed with another kind of format.", "use quant=nvfp4a16 or quant=mxfp4.")
    is_bytes = quant.bits == 8 and quant.symmetric and not (quant.block or quant.activation_bits)
    if quant.dynamic and not (is_bytes or quant.fp4 == "nvfp4"):
        fix = "use quant=nvfp4, fp8_dynamic, fp8_block or w8a8_dynamic."
        findings.refuse(f"quant.dynamic cannot apply: no runtime rounds the inputs of quant={quant.name} so.", fix)
    if quant.bits in (2, 3, 5, 6) and not quant.block and quant.has_budget:
        findings.refuse("a budget starts from a recipe of 4 bits.", "use a 4-bit recipe, or GGUF's.")
    if quant.activation_bits and not (quant.bits == 8 and quant.symmetric):
        findings.refuse("8-bit activations need symmetric 8-bit weights.", "set quant.bits=8 quant.symmetric=true.")
    if quant.bits_per_weight is not None and quant.max_size is not None:
        findings.refuse("quant.bits_per_weight and quant.max_size are two budgets.", "remove one of them.")
    if quant.max_time is not None and not units.parse_duration(quant.max_time):
        findings.refuse(f"quant.max_time={quant.max_time} is no duration.", "write it as in 90s, 30m or 1h30m.")
    if quant.max_time is not None and quant.effort != "normal":
        findings.refuse("quant.max_time chooses quant.effort, which is set too.", "remove one of them.")
    if quant.group_size == 0:
        findings.refuse("quant.group_size=0 is no size.", "set a positive size, or -1 for one scale a row.")


def without_unread(settings: Settings) -> tuple[Settings, list[str]]:
    """For a sweep: the settings with all that the recipe does not read put back to default, and those keys."""

    def reset(node: Any, key: str) -> Any:
        name, _, rest = key.partition(".")
        return replace(node, **{name: reset(getattr(node, name), rest) if rest else getattr(type(node)(), name)})

    target = None
    with Findings().collect():  # an unknown target or method is refused when the job is planned
        target = load_target(settings.target)
    keys = list(_unread(settings.quant, target.layout if target else None))
    settings = replace(settings, quant=reduce(reset, keys, settings.quant))
    dropped = [f"quant.{key}" for key in keys]
    if target is None:
        return settings, dropped
    with Findings().collect():
        for key in _unread_by_target(settings.target, target):
            own = replace(settings.target, **{key: getattr(TargetSettings(""), key)})
            settings, dropped = replace(settings, target=own), [*dropped, f"target.{key}"]
        if (
            needs_of(choose_method(settings.quant, target)[1], settings.quant) == "nothing"
            and settings.calib != CalibSettings()
        ):
            settings, dropped = replace(settings, calib=CalibSettings()), [*dropped, "calib"]
    return settings, dropped
