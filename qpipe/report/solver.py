"""What the solver met and chose, in words."""

from qpipe.errors import some_of
from qpipe.support.files import Json

COMPARISON = "comparison.json"  # in the quantize stage's output, at high effort
CONDITIONS = {
    "unreached": "no calibration token, as the router never picked their expert, and were quantized without its data",
    "overflow": "activations that overflow float32, and were rounded without them",
    "fp16_range": "activations past FP16's range, so a device that computes in FP16 may overflow",
    "few_tokens": "fewer calibration tokens than inputs, and rest on the damping: add text, or raise calib.samples",
    "singular": "a singular Hessian, and rest on the damping: use more varied calibration text",
    "dead_channels": "inputs that calibration never excited, which were rounded as ordinary ones",
    "outliers": "an input a thousand times the median one, which was given its weight",
    "constant_rows": "constant rows",
    "plainer_won": "a lower held-out error without error compensation, and were kept plain",
    "unprobed": "no scales folded, as the model's code failed the probe of its structure",
}


def solver_notes(layers: dict[str, Json]) -> list[str]:
    found = {key: [name for name, layer in layers.items() if key in layer.get("met", ())] for key in CONDITIONS}
    notes = [
        f"solver: {len(names)} layer(s) had {CONDITIONS[key]} ({some_of(names, 2)})."
        for key, names in found.items()
        if names
    ]
    if any(layer.get("sensitivity", 0) is None for layer in layers.values()):
        notes.append(
            "solver: sensitivity could not be measured in float32, so the budget followed the weights' errors."
        )
    return notes


def comparison_notes(found: Json) -> list[str]:
    if not found:
        return []
    high, normal = (found["kl"][name] for name in ("high", "normal"))
    text = "held-back tokens" if found["unseen"] else "calibration tokens, too few to hold any back,"
    scores = f"on {found['tokens']:,} {text} the KL is {high} at high effort and {normal} at normal"
    return [f"solver: {scores}" + (", so the normal build is kept." if found["kept"] == "normal" else ".")]


def choices(layer: Json) -> str:
    """A layer's line in the page."""
    words = [f"{key} {layer[key]:g}" for key in ("sensitivity", "damping", "alpha") if layer.get(key) is not None]
    words += ["activation-aware scales"] if layer.get("balanced") else []
    return ", ".join([*words, *(key.replace("_", " ") for key in layer.get("met", ()))])
