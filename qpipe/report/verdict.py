"""A verdict in words: what its grade means, why it failed, and what to try."""

from qpipe.errors import Problem
from qpipe.evaluate.grades import BROKEN, BROKEN_KL, DEGRADED, GOOD, LIMITS, NEAR_LOSSLESS
from qpipe.report.figures import number, recovery_of
from qpipe.support.files import Json

MEANINGS = {
    NEAR_LOSSLESS: "It is fit to ship, and hard to tell from its source.",
    GOOD: "It is fit to ship, though some of its answers differ from the source's.",
    DEGRADED: "It runs, but it gets things wrong that its source gets right.",
    BROKEN: "Do not ship it.",
}


def advice(report: Json) -> str:
    """How to get a build with less error."""
    if not (quant := report["settings"].get("quant")):
        return "use a build with more bits, or make one with qpipe; and check that model= is this build's source."
    bits, has_groups = quant["bits"] or 16, not (quant["block"] or quant.get("fp4") or quant["fp8"])
    ways = {
        "calibration, by removing quant.method=rtn": quant["method"] == "rtn",
        "quant.effort=high": report["method"] == "corrected" and quant.get("effort") != "high",
        "quant.group_size=32": has_groups and bits <= 4 and quant["group_size"] not in (16, 32),
        "a recipe with more bits": bits < 8,
        "keeping the layers with the largest errors float, with quant.ignored": bits >= 8,
    }
    return f"try {', or '.join(way for way, helps in ways.items() if helps)}."


def shortfall(report: Json) -> str | None:
    """For a build that passes, and is not fit to ship."""
    verify = report["verify"]
    if not verify["passed"] or verify.get("grade") not in (DEGRADED, BROKEN):
        return None
    why = "; ".join(verify["grade_reasons"])
    if not verify["source_is_trained"]:
        return f"the build is {verify['grade']} by KL alone, as the source has random weights: {why}."
    allowed = " It passes only by your own limit." * (verify["grade"] == BROKEN)
    return f"WARNING: the build is {verify['grade']}: {why}.{allowed} For less error, {advice(report)}"


def grade_notes(report: Json) -> list[str]:
    """For a build that passes, and may not be fit to ship."""
    verify, limit = report["verify"], LIMITS[GOOD].kl
    if note := shortfall(report):
        return [note]
    is_close = verify["passed"] and verify["source_is_trained"] and (verify["kl_interval"][1] or 0) > limit
    note = f"the KL's interval passes {limit:g}, where degraded begins: raise verify.samples to be sure."
    return [note] if is_close else []


def _quality_problem(report: Json) -> Problem:
    verify, quality = report["verify"], report["verify"]["quality"]
    scored = {"": verify["kl"], **verify.get("other_kl", {})}
    over = [label for label, kl in scored.items() if kl is None or kl > quality["max_kl"]]
    if over:
        why = f"KL {number(scored[over[0]])} {over[0]}".strip() + f" is over the limit of {quality['max_kl']:g}"
    else:
        why = "; ".join(verify["grade_reasons"])
    layers = report["layers"]
    worst = ", ".join(f"{name} ({layers[name]['error']:.2g})" for name in quality["worst_layers"])
    cause = f"the quality gate failed: {why}." + (f"\n       The largest relative errors: {worst}." if worst else "")
    if None in scored.values():
        return Problem(cause, "a score is not finite, which no limit accepts: " + advice(report))
    above = f" above {BROKEN_KL:g}" * (verify.get("grade") == BROKEN)
    return Problem(cause, f"{advice(report)} To accept it as it is, raise verify.max_kl{above}.")


def verdict_problems(report: Json) -> list[Problem]:
    """Why verification failed; empty if it did not."""
    verify = report["verify"]
    if verify["passed"] is not False:
        return []
    fix = "do not ship this build: the export or the runtime is at fault, not the recipe. Report it with report.json."
    missed = [f"{check['name']}: {check['detail']}" for check in verify["fidelity"]["checks"] if not check["passed"]]
    problems = [Problem("the fidelity gate failed.\n       " + "\n       ".join(missed), fix)] if missed else []
    if faults := verify.get("behaviour", {}).get("faults"):
        fix = (
            fix if "quant" in report["settings"] else "do not ship it: correct its files, or convert the source again."
        )
        problems.append(Problem("the build does not behave as its source.\n       " + "\n       ".join(faults), fix))
    if not verify["quality"]["passed"] and not faults and not (missed and verify["kl"] is None):
        problems.append(_quality_problem(report))
    tasks = verify.get("tasks") or {"results": []}
    for own in (own for own in tasks["results"] if not own["passed"]):
        is_low = own["recovery"] is not None
        why = (
            f"recovers {recovery_of(own)}, under verify.min_recovery={tasks['min_recovery']:g}"
            if is_low
            else "is not finite"
        )
        problems.append(Problem(f"the task gate failed: {own['task']} ({own['metric']}) {why}.", advice(report)))
    return problems
