"""A report's figures in words, for the terminal and the page alike."""

from collections import Counter

from qpipe.evaluate.grades import FIT_TO_SHIP
from qpipe.report.figures import against_source, kl_interval, number, task_lines
from qpipe.support import units
from qpipe.support.files import Json

_EARLIER = {
    None: ", unverified",
    True: ", verified by an earlier run",
    False: ", failed verification in an earlier run",
}
_LOADS = {True: "yes", False: "no", None: "not known"}


def _mixture(report: Json) -> list[str]:
    """What a budget chose."""
    counts = Counter(layer["precision"] for layer in report["layers"].values() if "sensitivity" in layer)
    listed = ", ".join(f"{count} {name}" for name, count in counts.most_common())
    return [f"{report['bits_per_weight']:.2f} bits a weight: {listed}"] if counts else []


def reference_of(verify: Json) -> str | None:
    """Where the scores are measured from less than the float model on its own class."""
    reference = verify.get("reference") or {"checked": True, "quantized": None}
    lacks = [f"itself quantized ({reference['quantized']})"] if reference["quantized"] else []
    return " and ".join(lacks + ["unchecked"] * (not reference["checked"])) or None


def calibrated_on(calibration: Json) -> str:
    images = calibration.get("images")
    with_images = f" ({images['tokens']:,} in {images['rows']} rows with images)" if images else ""
    return f"{calibration['tokens']:,} tokens{with_images}"


def runtime_rows(runtimes: Json) -> dict[str, str]:
    """Those that load the build come first."""
    rows = sorted(runtimes.items(), key=lambda row: not row[1]["loads"])
    return {name: _LOADS[own["loads"]] + f" ({own['detail']})" * bool(own["detail"]) for name, own in rows}


def summary_rows(report: Json) -> list[tuple[str, str, str]]:
    """Stage, time, result."""
    verify, calibration, revision = report["verify"], report["calibration"], report["source"]["revision"]
    results = {
        "load": [report["source"]["family"] + (f", commit {revision[:12]}" if revision else "")],
        "calibrate": [calibrated_on(calibration) if calibration.get("tokens") else "no data needed"],
        "quantize": [f"{len(report['layers'])} layers, {report['method']}", *_mixture(report)],
        "export": [
            units.size(report["size_bytes"]) + ("" if "verify" in report["stages"] else _EARLIER[verify["passed"]])
        ],
    }
    results |= {"verify": verdict_lines(verify), "benchmark": timing_lines(report)}
    return [
        (stage, "cached" if run["cached"] else units.duration(run["seconds"]), "\n".join(results[stage]))
        for stage, run in report["stages"].items()
    ]


def answers_of(verify: Json) -> str | None:
    own = verify.get("behaviour") or {"judged": 0}
    return f"{own['missed']} of {own['judged']} answers are worse than the source's" if own["judged"] else None


def verdict_lines(verify: Json) -> list[str]:
    if verify["passed"] is None:
        return []
    is_fit = verify["passed"] and verify.get("grade") in FIT_TO_SHIP
    interval = f"95% interval {kl_interval(verify)}, " * bool(kl_interval(verify))
    lines = [
        f"{'passed' if verify['passed'] else 'FAILED'} in {verify['runtime']}",
        verify.get("grade") and f"grade: {verify['grade']}" + ", fit to ship" * is_fit,
        f"KL {number(verify['kl'])} ({interval}limit {verify['quality']['max_kl']:g}), "
        f"top-1 {number(verify['top1'], '.1%')}",
        f"perplexity {number(verify['perplexity'])} (source {number(verify['source_perplexity'])})",
        *(f"KL {number(kl)} {label}" for label, kl in verify.get("other_kl", {}).items()),
        answers_of(verify),
        *(f"{name}: {text}" for name, text in task_lines(verify).items()),
        reference_of(verify) and f"the reference is {reference_of(verify)}",
    ]
    return list(filter(None, lines))


def timing_lines(report: Json) -> list[str]:
    if not (timed := report["benchmark"]):
        return []
    lines = [
        f"{mode}: {own['tokens_per_second']:.1f} tokens/s, first token {own['first_token_seconds'] * 1000:.0f} ms, "
        f"load {own['load_seconds']:.1f} s, {units.size(own['peak_memory_bytes'])}"
        for mode, own in timed["modes"].items()
    ] or ["not measured: this machine cannot run the target's runtime"]
    for own in (own for own in against_source(report) if own.source or own.name.startswith("memory")):
        lines.append(f"{own.name}: {own.build}" + f" (source {own.source})" * bool(own.source))
    return lines + [f"the source is not timed: {own}" for own in [timed.get("source", {}).get("reason")] if own]
