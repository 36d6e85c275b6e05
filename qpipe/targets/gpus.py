"""NVIDIA GPUs by name."""

import re

from qpipe.errors import Findings, nearest

FIRST_WITH_FP8, FIRST_WITH_FP4 = 89, 100
_NAMES = {
    70: ("v100",),
    75: ("t4",),
    80: ("a100", "a800", "a30"),
    86: ("a10", "a10g", "a40", "a6000", "rtx3090"),
    89: ("l4", "l20", "l40", "l40s", "rtx4090", "rtx6000ada"),
    90: ("h100", "h200", "h800", "h20", "gh200"),
    100: ("b100", "b200", "gb200", "b300", "gb300"),
    120: ("rtx5090", "rtxpro6000"),
}
GPUS = {name: number for number, names in _NAMES.items() for name in names}


def capability_of(device: str) -> int | None:
    """As 90 for h100 or sm_90."""
    name = re.sub(r"[ _-]", "", device.lower())
    return int(name[2:]) if re.fullmatch(r"sm\d{2,3}", name) else GPUS.get(name)


def refuse_unknown(device: str, findings: Findings, others: tuple[str, ...] = ()) -> None:
    names = [*others, *GPUS]
    guess = "h100" if device.lower() in ("gpu", "cuda") else nearest(device.lower(), names, 0.4) or "h100"
    fix = f"did you mean target.device={guess}? Any other of NVIDIA's can be named as in sm_89; other makers' cannot."
    findings.refuse(f"target.device={device} is not one of: {', '.join(names)}.", fix)
