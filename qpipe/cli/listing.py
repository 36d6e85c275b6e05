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
    rows: list[Sequence[str]] = [("arch", "model_type", *(f"recipes for {target}" for target in table[0][1]))]
    remarks: dict[tuple[str, str], list[str]] = {}
    for mapping, targets in table:
        rows.append(
            (mapping.name, ", ".join(mapping.model_types), *(", ".join(own.recipes) or "-" for own in targets.values()))
        )
        for target, own in targets.items():
            for remark in own.remarks:
                remarks.setdefault((target, remark), []).append(mapping.name)
    terminal.show_families(
        rows, [f"{', '.join(names)} on {target}: {text}" for (target, text), names in remarks.items()]
    )
    return errors.DONE
