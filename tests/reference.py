"""`python -m tests.reference` writes docs/settings.md from the schema and from conf/."""

import json
from dataclasses import MISSING

from qpipe.config.catalog import shipped_catalog
from qpipe.config.compose import compose
from qpipe.config.schema import Settings
from qpipe.config.typed import leaves
from tests.running import ROOT

PAGE = ROOT / "docs/settings.md"
SECTIONS = {
    "model": "See [Architectures](architectures.md) for quantized sources, adapters and remote code.",
    "quant": "A recipe sets some of these. See [Recipes](recipes.md) and [The solver](solver.md).",
    "calib": "The [calibration data](recipes.md#calibration-data).",
    "target": "The runtime and its hardware. Each target takes only the keys that its own page names.",
    "verify": "What [verification](verification.md) measures, and its limits.",
    "benchmark": "The [timing](verification.md#speed-and-memory) of the build.",
    "other": "The run as a whole. See [Pipeline](pipeline.md) and [Sweeps](sweeps.md).",
}


def table(heading, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))


def setting_row(key, item):
    limits = item.metadata
    default = "" if item.default is MISSING else f"`{json.dumps(item.default).strip(chr(34))}`".replace("``", "")
    values = ", ".join(f"`{own}`" for own in limits.get("choices", ()))
    if "low" in limits:
        values = f"{limits['low']} to {limits['high']:,}" if "high" in limits else f"from {limits['low']}"
    return f"`{key}`", default, values, limits["help"].replace("<", r"\<")


def text():
    catalog = shipped_catalog()
    parts = [
        "# Settings",
        "`python -m tests.reference` makes this page from the schema and `conf/`.\n[Configuration](configuration.md) "
        "explains how to give a setting. A default of `null` means that qpipe chooses, as the last column says.",
    ]
    for group, title in (
        ("target", "Targets"),
        ("quant", "Recipes"),
        ("model", "Models"),
        ("calib", "Calibration texts"),
    ):
        rows = [[f"`{name}`", purpose] for name, purpose in catalog.purposes(group).items()]
        if group == "quant":
            limits = (
                compose({"model.id": "any", group: name}, catalog).quant.max_kl for name in catalog.purposes(group)
            )
            rows = [[*row, f"{limit:g}"] for row, limit in zip(rows, limits, strict=True)]
        parts += [f"## {title}", table((f"`{group}=`", "What it is for", "KL limit")[: len(rows[0])], rows)]
    for section, about in SECTIONS.items():
        rows = [
            setting_row(key, item)
            for key, _, item in leaves(Settings)
            if "help" in item.metadata and (key.partition(".")[0] if "." in key else "other") == section
        ]
        parts += [f"## Keys: {section}", about, table(("Key", "Default", "Values", "Meaning"), rows)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")
