"""What the command prints: the plan, one summary table, and problems. Plain text, so it reads well in a log."""

import os
import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path

from qpipe.errors import DONE, NOT_VERIFIED, Problem, some_of
from qpipe.formats import FALLBACK
from qpipe.model.info import Linear
from qpipe.plan.budget import carried
from qpipe.plan.types import Estimates, Plan, Text
from qpipe.report.choosing import picks_of
from qpipe.report.folder import PAGE, folder_of
from qpipe.report.points import Point, comparable
from qpipe.report.summary import runtime_rows, summary_rows, timing_lines, verdict_lines
from qpipe.report.table import HEADINGS, table_rows
from qpipe.report.verdict import verdict_problems
from qpipe.support import units
from qpipe.support.files import Json


def show_table(rows: Iterable[Sequence[str]]) -> None:
    """Aligned columns. A cell may have several lines."""
    lines = [line for row in rows for line in zip_longest(*(cell.split("\n") for cell in row), fillvalue="")]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    indent = 2 + sum(width + 2 for width in widths[:-1])
    room = shutil.get_terminal_size().columns - indent if sys.stdout.isatty() else 0
    for *cells, last in lines:
        pieces = textwrap.wrap(last, room, break_long_words=False, break_on_hyphens=False) if room >= 30 else [last]
        start = "".join(cell.ljust(width + 2) for cell, width in zip(cells, widths, strict=False))
        print(("  " + start + ("\n" + " " * indent).join(pieces)).rstrip())
    sys.stdout.flush()


def _short(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def show_heading(text: str) -> None:
    print(f"\n{text}")


def show_problems(problems: Sequence[Problem]) -> None:
    sys.stdout.flush()
    for problem in problems:
        print(problem, file=sys.stderr)


def show_plan(plan: Plan, estimates: Estimates, delivers: bool = True) -> None:
    info, settings = plan.info, plan.settings
    types = "/".join(sorted({plan.tensors.info(own.weight).dtype for own in info.linears}))
    commit = f" at {plan.source.revision[:12]}" if plan.source.revision else ""
    family = " ".join(filter(None, [info.family, str(plan.reading.model.config.get("architecture") or "")]))
    kind = f"{info.spec.positions} positions" if info.spec else f"{info.num_experts} experts" * bool(info.num_experts)
    facts = [family, f"{len(info.blocks)} blocks", kind, f"{info.parameters / 1e6:,.1f}M weights in {types}"]
    source = ", ".join([*filter(None, facts), "computed in F32"])
    download = f", after a download of {units.size(estimates.download)}" if estimates.download else ""
    memory = f"{units.size(max(estimates.memory.values(), default=0))} of {units.size(estimates.free_memory)}"
    disk = f"{units.size(estimates.cache_disk)} of {units.size(estimates.free_disk)}"
    needs = f"about {units.duration(sum(estimates.seconds.values()))}{download}; memory {memory}; disk {disk}"
    needs += "\n" + ", ".join(f"{stage} {units.duration(spent)}" for stage, spent in estimates.seconds.items())
    effort = f", at {settings.quant.effort} effort" * (settings.quant.effort != "normal")
    others = (name for name in carried(plan.tensors, plan.target.layout) if name not in info.by_weight)
    bits = 8 * (estimates.size - plan.vision_size - sum(map(plan.tensors.float_size, others))) / info.parameters
    output = _short(plan.output) if delivers else "not kept"
    runtimes = runtime_rows({name: asdict(own) for name, own in plan.runtimes.items()})
    print("plan")
    show_table(
        [
            ("model", f"{plan.source.label}{commit}\n{source}"),
            ("recipe", "\n".join([f"{settings.quant.name} by {plan.method_name}{effort}", *_precisions(plan)])),
            ("calibration", _text(plan.calibration) if plan.calibration else "none needed"),
            *_start(plan.calibration),
            ("target", f"{settings.target.name} on {settings.target.device}"),
            *([("loads in", "\n".join(f"{name}: {text}" for name, text in runtimes.items()))] if runtimes else []),
            (
                "verify",
                f"{_text(plan.scoring)}; KL limit {plan.max_kl:g}"
                if "verify" in (settings.stages or ["verify"])
                else "not in this run",
            ),
            *_start(plan.scoring),
            *([("tasks", some_of(plan.tasks.names, 8))] if plan.tasks else []),
            ("output", f"{output}, about {units.size(estimates.size)} of weights, {bits:.2f} bits each"),
            ("needs", needs if estimates.seconds else "nothing: every stage has run before"),
            *(("note", note) for note in plan.notes),
        ]
    )


def _text(text: Text) -> str:
    split = f" ({text.source.split})" if text.source.split else ""
    kind = "images" if text.has_own_images else "drawn pictures"
    images = f", with {kind} in {f'{text.images} rows' if text.images else f'{text.image_share:.0%} of them'}"
    return f"up to {text.samples} x {text.length} tokens of {text.source.label}{split}" + images * bool(
        text.image_share
    )


def _start(text: Text | None) -> list[tuple[str, str]]:
    """Escaped, so that line ends show and no text steers the terminal."""
    return [("", f"starts: {text.start!r}")] if text and text.start else []


def _precisions(plan: Plan) -> list[str]:
    """A line a precision. A kind of layer is named once where every block has it so."""
    info, quant, groups = plan.info, plan.settings.quant, dict[str, list[Linear]]()
    for linear in info.linears:
        fmt, in_block = plan.formats.get(linear.name), linear.block is not None
        label = str(fmt or "float")
        if fmt and fmt.bits < 8 and quant.ratio < 1:
            label += f" ({quant.ratio:.0%} of these, the rest {FALLBACK})"
        if fmt and plan.budget:
            label = f"{units.size(plan.budget.size)}, mixed by sensitivity"
        if fmt and in_block and quant.activation_bits:
            label += f", int{quant.activation_bits} inputs"
        if fmt and fmt.input_rounding and not plan.budget:
            label += f", {quant.fp4 or ('fp8' if quant.fp8 else 'int8')} inputs"
        groups.setdefault(label, []).append(linear)
    lines, totals = [], Counter(own.label for own in info.linears if own.block is not None)
    for label, linears in sorted(groups.items(), key=lambda item: item[0] == "float"):
        counts = Counter(own.label for own in linears)
        everywhere = [kind for kind, total in totals.items() if counts[kind] == total]
        names = [own.name for own in linears if own.label not in everywhere]
        if info.tied:
            names = [f"{name} (also the head)" if name == info.embedding.name else name for name in names]
        every = "every " + ", ".join(_short_name(kind, totals) for kind in everywhere) if everywhere else ""
        lines.append(f"{label}: {'; '.join(filter(None, [every, some_of(names, 4)]))}")
    return lines + ([f"{quant.kv_cache}: the KV cache"] if quant.kv_cache else [])


def _short_name(label: str, others: Iterable[str]) -> str:
    """The last part of a layer's name, where that is clear."""
    last = label.rpartition(".")[2]
    is_clear = "*" not in label and last != "gate" and sum(f".{other}".endswith(f".{last}") for other in others) == 1
    return last if is_clear else label


def show_families(rows: list[Sequence[str]], remarks: list[str]) -> None:
    show_table(rows)
    print("\n".join(["", *remarks]))


def show_report(report: Json, output: Path, shown_notes: Sequence[str]) -> None:
    print("\nsummary")
    rows = summary_rows(report) + [
        ("note", "", note) for note in report["notes"] if note not in shown_notes or note.startswith("WARNING")
    ]
    if "export" in report["stages"]:
        rows.append(("build", "", _short(folder_of(report, output) / "model")))
        rows.append(("report", "", _short(folder_of(report, output) / PAGE)))
    show_table(rows)
    show_problems(verdict_problems(report))


def show_audit(report: Json, folder: Path) -> None:
    rows = [("verify", "\n".join(verdict_lines(report["verify"]))), ("benchmark", "\n".join(timing_lines(report)))]
    rows += [*(("note", note) for note in report["notes"]), ("report", _short(folder / PAGE))]
    show_table(row for row in rows if row[1])
    show_problems(verdict_problems(report))


def status_of(report: Json) -> int:
    return NOT_VERIFIED if "verify" in report["stages"] and verdict_problems(report) else DONE


def show_points(title: str, points: list[Point], folder: Path | None) -> None:
    print(f"\n{title}")
    show_table([HEADINGS, *table_rows(points)])
    for point in points:
        if point.note:
            print(f"  {point.name}: {point.note}")
    if len(groups := comparable(points)) > 1:
        sets = "; ".join(some_of([own.name for own in group]) for group in groups)
        print(f"  errors compare only among builds of one source and scoring text: {sets}")
    for group in groups:
        for pick in picks_of(group):
            alike = f"; cannot be told apart from {some_of([own.name for own in pick.alike])}" * bool(pick.alike)
            print(f"  recommended, the {pick.name} good build: {pick.point.name} ({pick.figure}{alike})")
        if not picks_of(group):
            print("  no build is recommended: none is good and within the limits.")
    if folder:
        print(f"  reports: {_short(folder / 'report.html')}, {_short(folder / 'report.csv')}")
