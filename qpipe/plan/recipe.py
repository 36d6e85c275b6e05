"""Which settings a recipe reads, and which method solves it."""

from dataclasses import replace
from functools import reduce
from typing import Any

from qpipe.config.schema import CalibSettings, QuantSettings, Settings
from qpipe.errors import Findings, nearest, refusal
from qpipe.quantization.grid import PER_ROW
from qpipe.quantization.methods import Method, load_method, method_modules
from qpipe.targets import Target, load_target

_NNCF_KEYS = ("nncf.awq", "nncf.scale_estimation", "nncf.gptq")


def choose_method(quant: QuantSettings, target: Target) -> tuple[str, Method]:
    modules, name = method_modules() | target.METHODS, quant.method
    if name == "auto":
        name = "smoothquant" if quant.activation_bits else "rtn"
    if name not in modules:
        names = ["auto", *sorted(modules)]
        cause = f"quant.method={name} is not one of: {', '.join(names)}."
        raise refusal(cause, f"did you mean quant.method={nearest(name, names)}?")
    return name, load_method(modules[name])


def _value(settings: Any, key: str) -> Any:
    return reduce(getattr, key.split("."), settings)


def _unread(quant: QuantSettings) -> dict[str, str]:
    """Keys of `quant` that differ from their defaults although the recipe cannot use them, with the reason."""
    reasons: dict[str, str] = {}
    if quant.method != "nncf":
        reasons |= dict.fromkeys(_NNCF_KEYS, "it is an option of quant.method=nncf")
    if quant.bits == 8:
        keys = ("ratio", "all_layers", *_NNCF_KEYS, *(() if quant.group_size == PER_ROW else ("group_size",)))
        reasons |= dict.fromkeys(keys, f"quant={quant.name} has 8 bits and one scale a row in every layer")
    if not quant.smoothing:
        reasons["smooth_alpha"] = "quant.smoothing is false"
    if not quant.activation_bits:
        reasons |= dict.fromkeys(
            ("smoothing", "smooth_alpha", "reduce_range"), f"quant={quant.name} keeps activations float"
        )
    if quant.bits is None:
        keys = ("symmetric", "group_size", "ratio", "all_layers", "ignored", *_NNCF_KEYS)
        reasons |= dict.fromkeys(keys, f"quant={quant.name} keeps every weight float")
    return {key: reason for key, reason in reasons.items() if _value(quant, key) != _value(QuantSettings(), key)}


def check_recipe(quant: QuantSettings, findings: Findings) -> None:
    for key, reason in _unread(quant).items():
        other = "use quant.method=nncf with a 4-bit recipe" if key in _NNCF_KEYS else "choose a recipe that reads it"
        findings.refuse(f"quant.{key} cannot apply: {reason}.", f"remove quant.{key}, or {other}.")
    if quant.activation_bits and not (quant.bits == 8 and quant.symmetric):
        findings.refuse("8-bit activations need symmetric 8-bit weights.", "set quant.bits=8 quant.symmetric=true.")
    if quant.group_size == 0:
        findings.refuse("quant.group_size=0 is no size.", "set a positive size, or -1 for one scale a row.")


def without_unread(settings: Settings) -> tuple[Settings, list[str]]:
    """For a sweep: the settings with all that the recipe does not read put back to default, and those keys."""

    def reset(node: Any, key: str) -> Any:
        name, _, rest = key.partition(".")
        return replace(node, **{name: reset(getattr(node, name), rest) if rest else getattr(type(node)(), name)})

    keys = list(_unread(settings.quant))
    settings = replace(settings, quant=reduce(reset, keys, settings.quant))
    dropped = [f"quant.{key}" for key in keys]
    with Findings().collect():  # an unknown target or method is refused when the job is planned
        _, method = choose_method(settings.quant, load_target(settings.target.format))
        if method.needs(settings.quant) == "nothing" and settings.calib != CalibSettings():
            settings, dropped = replace(settings, calib=CalibSettings()), [*dropped, "calib"]
    return settings, dropped
