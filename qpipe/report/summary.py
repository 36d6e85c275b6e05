"""A report's figures in words, for the terminal and the page alike."""

from collections import Counter

from qpipe.errors import Problem
from qpipe.support import units
from qpipe.support.files import Json

_EARLIER = {
    None: ", unverified",
    True: ", verified by an earlier run",
    False: ", failed verification in an earlier run",
}
_LOADS = {True: "yes", False: "no", None: "not known"}


def number(value: float | None, form: str = ".4g") -> str:
    return "n/a" if value is None else format(value, form)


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
    if verify["passed"] is not None:
        results["verify"] = [
            f"{'passed' if verify['passed'] else 'FAILED'} in {verify['runtime']}",
            f"KL {number(verify['kl'])} (limit {verify['quality']['max_kl']:g}), top-1 {number(verify['top1'], '.1%')}",
            f"perplexity {number(verify['perplexity'])} (source {number(verify['source_perplexity'])})",
            *(f"KL {number(kl)} {label}" for label, kl in verify.get("other_kl", {}).items()),
            *(f"the reference is {own}" for own in [reference_of(verify)] if own),
        ]
    if report["benchmark"]:
        results["benchmark"] = [
            f"{mode}: {timed['tokens_per_second']:.1f} tokens/s, "
            f"first token {timed['first_token_seconds'] * 1000:.0f} ms, "
            f"load {timed['load_seconds']:.1f} s, {units.size(timed['peak_memory_bytes'])}"
            for mode, timed in report["benchmark"]["modes"].items()
        ] or ["not measured: this machine cannot run the target's runtime"]
    return [
        (stage, "cached" if run["cached"] else units.duration(run["seconds"]), "\n".join(results[stage]))
        for stage, run in report["stages"].items()
    ]


def verdict_problems(report: Json) -> list[Problem]:
    """Why verification failed; empty if it did not."""
    verify = report["verify"]
    if verify["passed"] is not False:
        return []
    fix = "do not ship this build: the export or the runtime is at fault, not the recipe. Report it with report.json."
    missed = [f"{check['name']}: {check['detail']}" for check in verify["fidelity"]["checks"] if not check["passed"]]
    problems = [Problem("the fidelity gate failed.\n       " + "\n       ".join(missed), fix)] if missed else []
    quality = verify["quality"]
    if not quality["passed"] and not (missed and verify["kl"] is None):
        worst = ", ".join(f"{name} ({report['layers'][name]['error']:.2g})" for name in quality["worst_layers"])
        scored = {"": verify["kl"], **verify.get("other_kl", {})}
        label = next((label for label, kl in scored.items() if kl is None or kl > quality["max_kl"]), "")
        found = f"KL {number(scored[label])} {label}".strip()
        cause = f"the quality gate failed: {found} is over the limit of {quality['max_kl']:g}."
        fix = "keep the worst layers float with quant.ignored, use a finer recipe, or raise verify.max_kl."
        problems.append(Problem(cause + (f"\n       The largest relative errors: {worst}." if worst else ""), fix))
    return problems
