"""`qpipe list`: the mapped families by target and recipe, and the other types that transformers has."""

from collections.abc import Collection, Sequence

from qpipe import errors
from qpipe.cli import terminal
from qpipe.cli.arguments import parse_arguments, purpose_lines
from qpipe.config.catalog import Catalog
from qpipe.errors import refusal
from qpipe.plan.families import support_table
from qpipe.plan.walk import read_walk
from qpipe.targets import target_class
from qpipe.targets.base import ANY_TYPE

_USAGE = "qpipe list [--config-dir DIR] [target.device=DEVICE]"


def list_command(words: Sequence[str]) -> int:
    arguments = parse_arguments(words)
    if arguments.help:
        print(f"usage: {_USAGE}\n\nShows what each recipe is for, and which models and recipes each target takes.")
        return errors.DONE
    given = dict(word.partition("=")[::2] for word in arguments.overrides)
    if unknown := sorted(set(given) - {"target.device"}):
        raise refusal(f"`qpipe list` does not take {', '.join(unknown)}.", f"run {_USAGE}")
    table = support_table(catalog := Catalog(arguments.config_dir), given.get("target.device"))
    # Most families take every recipe that a target has, so those are named once.
    taken = {target: sorted({name for _, own in table for name in own[target].recipes}) for target in table[0][1]}
    if not (taken := {target: names for target, names in taken.items() if names}):
        raise refusal(f"no target has target.device={given.get('target.device')}.", "try cpu, gpu or npu.")
    rows: list[Sequence[str]] = [("arch", "model_type", *taken)]
    remarks: dict[tuple[str, str], list[str]] = {}  # the families, by the targets and the text
    for mapping, every in table:
        targets = {name: every[name] for name in taken}
        cells = [
            "all" if own.recipes == taken[name] else ", ".join(own.recipes) or "-" for name, own in targets.items()
        ]
        cells = ["as text" if own.remarks else "whole" for own in targets.values()] if mapping.wraps else cells
        rows.append((mapping.name, ", ".join(mapping.model_types), *cells))
        for remark in dict.fromkeys(text for own in targets.values() for text in own.remarks):
            where = [name for name, own in targets.items() if remark in own.remarks]
            label = "every target" if len(where) == len(targets) > 1 else ", ".join(where)
            remarks.setdefault((label, remark), []).append(mapping.name)
    lines = [f"all recipes for {target}: {', '.join(names)}" for target, names in taken.items()]
    lines += [f"{', '.join(names)} on {target}: {text}" for (target, text), names in remarks.items()]
    terminal.show_families(
        rows, [*lines, *_walked({name for mapping, _ in table for name in mapping.model_types}, taken)]
    )
    print("\n".join(["", "what each recipe is for:", *(line.strip() for line in purpose_lines(catalog, "quant"))]))
    return errors.DONE


def _walked(mapped: set[str], targets: Collection[str]) -> list[str]:
    walk, by_class = read_walk(), [name for name in targets if target_class(name).layout.runs_class]
    by_class = [name for name in by_class if not target_class(name).layout.listed_types()]
    if not by_class:
        return []
    others = ", ".join(name for name in walk.built if name not in mapped)
    heading = (
        f"{', '.join(by_class)} need no mapping. Of the types in transformers {walk.transformers}, these build too"
    )
    surveyed = {name: sorted(target_class(name).layout.listed_types() - mapped) for name in targets}
    more = (
        f"{name} also takes most other language models; until=plan says whether it takes yours."
        if ANY_TYPE in own
        else f"{name} also takes these language models: {', '.join(own)}"
        for name, own in surveyed.items()
        if own
    )
    return ["", *more, f"{heading}: {others}", *(f"{name} is refused: {cause}" for name, cause in walk.refused.items())]
