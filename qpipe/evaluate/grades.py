"""From a build's figures to its grade. docs/verification.md has the study behind the limits."""

from dataclasses import dataclass

from qpipe.support.files import Json

GRADES = NEAR_LOSSLESS, GOOD, DEGRADED, BROKEN = ("near-lossless", "good", "degraded", "broken")
FIT_TO_SHIP = GRADES[:2]


@dataclass(frozen=True)
class Limits:
    kl: float
    kl_p99: float
    top1_sure: float
    missed: float  # the share of the questions


LIMITS = {
    NEAR_LOSSLESS: Limits(0.02, 0.2, 0.99, 0.25),
    GOOD: Limits(0.15, 1.5, 0.93, 0.5),
    DEGRADED: Limits(1.0, 10.0, 0.6, 1.0),
}
BROKEN_KL = LIMITS[DEGRADED].kl


def _misses(figures: Json, grade: str) -> list[str]:
    """A figure that was not measured misses nothing."""
    limits, found = LIMITS[grade], list[str]()
    for label, kl in {"": figures["kl"], **figures.get("other_kl", {})}.items():
        if kl > limits.kl:
            found.append(f"KL {kl:.3g} {label}".strip() + f" is over {limits.kl:g}")
    if (tail := figures.get("kl_p99") or 0) > limits.kl_p99:
        found.append(f"on 1% of the tokens KL is over {tail:.3g} (limit {limits.kl_p99:g})")
    if (sure := figures.get("top1_sure")) is not None and sure < limits.top1_sure:
        found.append(f"where the source is sure of a token, {sure:.1%} agree (at least {limits.top1_sure:.0%} must)")
    behaviour = figures.get("behaviour") or {"missed": 0, "judged": 0}
    if behaviour["missed"] > max(limits.missed * behaviour["judged"], 1):
        found.append(f"{behaviour['missed']} of {behaviour['judged']} answers are worse than the source's")
    return found


def grade_of(figures: Json) -> tuple[str, list[str]]:
    """The best grade whose limits they meet, and why it is not the one above. `figures` are as in a verdict."""
    reasons: list[str] = []
    for grade in LIMITS:
        if not (found := _misses(figures, grade)):
            return grade, reasons
        reasons = found
    return BROKEN, reasons
