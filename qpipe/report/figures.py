"""A report's figures, beside the source's and with their intervals. A report of an earlier release lacks some."""

from dataclasses import dataclass

from qpipe.support import units
from qpipe.support.files import Json


def number(value: float | None, form: str = ".4g") -> str:
    return "n/a" if value is None else format(value, form)


def _between(interval: list[float | None] | None, form: str) -> str:
    return f"{number(interval[0], form)} to {number(interval[1], form)}" if interval else ""


def kl_interval(verify: Json) -> str:
    return _between(verify.get("kl_interval"), ".3g")


def recovery_of(result: Json) -> str:
    interval = _between(result["recovery_interval"], ".1%")
    return number(result["recovery"], ".1%") + f" ({interval})" * bool(interval)


def task_lines(verify: Json) -> dict[str, str]:
    return {
        f"{own['task']}, {own['metric']}": f"{number(own['build'])} (source {number(own['source'])}), "
        f"recovery {recovery_of(own)}" + (f", {own['flips']:.1%} flip" if own["flips"] is not None else "")
        for own in (verify.get("tasks") or {}).get("results", ())
    }


def fastest_mode(timed: Json | None) -> tuple[str | None, Json]:
    modes = (timed or {}).get("modes", {})
    return max(modes.items(), key=lambda own: own[1]["tokens_per_second"], default=(None, {}))


@dataclass(frozen=True)
class Against:
    """One figure of the build's, and the source's."""

    name: str
    build: str
    source: str = ""
    ratio: str = ""


def _ratio(build: float, source: float | None) -> str:
    return f"{build / source:.2f}×" if source else ""


def against_source(report: Json) -> list[Against]:
    """Size, speed and memory, as far as they are known."""
    timed = report["benchmark"] or {}
    size, source = report["size_bytes"], report["source"].get("size_bytes")
    found = [Against("size", units.size(size), units.size(source) if source else "", _ratio(size, source))]
    if speed := fastest_mode(timed)[1].get("tokens_per_second"):
        source = fastest_mode(timed.get("source"))[1].get("tokens_per_second")
        found.append(
            Against("speed", f"{speed:.1f} tokens/s", f"{source:.1f} tokens/s" if source else "", _ratio(speed, source))
        )
    if memory := timed.get("memory"):
        own, source = memory["bytes"], memory["source_bytes"]
        name = f"memory at {memory['context_tokens']:,} tokens"
        found.append(Against(name, units.size(own), units.size(source) if source else "", _ratio(own, source)))
    return found


def memory_at(report: Json, context: int, drops_old_keys: bool) -> Json | None:
    """The benchmark's peak, or else the files' size, and a KV cache of 16 bits, or 8 if the recipe says so."""
    if (layers := report["verify"].get("kv_cache_layers")) is None:
        return None
    values = sum(width * (min(window, context) if window and drops_old_keys else context) for width, window in layers)
    timed, cache = report["benchmark"], values * (1 if report["settings"].get("quant", {}).get("kv_cache") else 2)
    peak, source = (fastest_mode(own)[1].get("peak_memory_bytes") for own in (timed, timed.get("source")))
    source = source if peak else report["source"]["size_bytes"]
    return {
        "context_tokens": context,
        "kv_cache_bytes": cache,
        "bytes": (peak or report["size_bytes"]) + cache,
        "source_bytes": source and source + 2 * values,
        "measured": bool(peak),
    }
