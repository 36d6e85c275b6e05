"""`qpipe list`: the families, by target and recipe."""

from collections.abc import Sequence

from qpipe import errors
from qpipe.cli import terminal
from qpipe.cli.arguments import parse_arguments
from qpipe.config.catalog import Catalog
from qpipe.errors import refusal
from qpipe.plan.families import support_table

_USAGE = "qpipe list [--config-dir DIR] [target.device=DEVICE]"


def list_command(words: Sequence[str]) -> int:
    arguments = parse_arguments(words)
    if arguments.help:
        print(f"usage: {_USAGE}\n\nShows the recipes that each target takes for each family.")
        return errors.DONE
    given = dict(word.partition("=")[::2] for word in arguments.overrides)
    if unknown := sorted(set(given) - {"target.device"}):
        raise refusal(f"`qpipe list` does not take {', '.join(unknown)}.", f"run {_USAGE}")
    table = support_table(Catalog(arguments.config_dir), given.get("target.device"))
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
        cells = ["as text"] * len(cells) if mapping.wraps else cells
        rows.append((mapping.name, ", ".join(mapping.model_types), *cells))
        for remark in dict.fromkeys(text for own in targets.values() for text in own.remarks):
            where = [name for name, own in targets.items() if remark in own.remarks]
            label = "every target" if len(where) == len(targets) > 1 else ", ".join(where)
            remarks.setdefault((label, remark), []).append(mapping.name)
    lines = [f"all recipes for {target}: {', '.join(names)}" for target, names in taken.items()]
    lines += [f"{', '.join(names)} on {target}: {text}" for (target, text), names in remarks.items()]
    terminal.show_families(rows, lines)
    return errors.DONE
