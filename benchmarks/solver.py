"""The calibrated solver at int4 symmetric, group 64: against its peers, and against itself."""

import argparse
import json
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks.builds import Built, build_with_optimum, build_with_qpipe, build_with_script
from benchmarks.inputs import folder_of, scoring_samples, share_calibration
from benchmarks.scores import score, source_logits
from benchmarks.shapes import write_mistral_shape
from qpipe.config import overrides
from qpipe.config.catalog import Catalog
from qpipe.config.compose import compose
from qpipe.plan.planner import make_plan
from qpipe.support.files import Json, read_json, write_json

RECIPE = ("quant=int4_sym", "quant.group_size=64")
PEERS = ("optimum-intel:awq", "auto-round", *(f"llm-compressor:{own}" for own in ("gptq", "gptq-mse", "awq-gptq")))


def _cost(built: Built) -> Json:
    return {**asdict(built.usage), "weight_bytes": built.weight_bytes}


def peers(options: argparse.Namespace, work: Path) -> None:
    """The solver beside each peer's calibrated method. A build that sets quant.effort chooses its own samples."""
    source = folder_of(options.model)
    words, scoring = share_calibration(source, options.calibration, work), scoring_samples(source, options.scoring)
    expected, rows = source_logits(source, scoring), {}

    def row(built: Built) -> Json:
        return _cost(built) | score(built.folder, scoring, expected, source)

    for peer in options.peers:
        folder, (tool, *recipe) = work / Path(options.model).name / peer.replace(":", "-"), peer.split(":")
        case, kept = {"calibration": options.calibration, "scoring": options.scoring}, folder / "row.json"
        if options.keep and kept.exists() and read_json(kept)["case"] == case:
            rows[peer] = read_json(kept)["row"] | {"from_an_earlier_run": True}
        else:
            rows[peer] = row(build_with_script(tool, folder, work, *recipe, source, work / "samples.json"))
            write_json(kept, {"case": case, "row": rows[peer]})
        print(json.dumps({"tool": peer, **rows[peer]}), flush=True)
    for variant in options.settings:
        text = words[:1] if "quant.effort" in variant else words
        own = row(build_with_qpipe(source, work / "qpipe", *RECIPE, *text, *variant.split()))
        print(json.dumps({"tool": "qpipe", "settings": variant, **own}))
        for peer, other in rows.items():
            shares = {key: round(own[key] / other[key], 3) for key in ("kl", "seconds", "memory_bytes", "weight_bytes")}
            print(json.dumps({"tool": f"qpipe / {peer}", **shares}), flush=True)


def variants(options: argparse.Namespace, work: Path) -> None:
    """int4_sym with other settings, on one or more scoring texts: for ablations, budgets and kinds of text."""
    source = folder_of(options.model)
    texts = {Path(text).name: scoring_samples(source, text) for text in options.scoring}
    expected = {name: source_logits(source, samples) for name, samples in texts.items()}
    for variant in options.settings:
        built = build_with_qpipe(
            source, work / "qpipe", RECIPE[0], f"calib.source={options.calibration}", *variant.split()
        )
        kl = {name: score(built.folder, samples, expected[name], source)["kl"] for name, samples in texts.items()}
        print(json.dumps({"settings": variant, **_cost(built), "kl": kl}), flush=True)


def estimates(options: argparse.Namespace, work: Path) -> None:
    """The solver's time and memory on some layers of Mistral-7B's shape, beside what the plan foretold."""
    tokenizer = options.tokenizer or folder_of("smollm2_135m")
    source, folder = write_mistral_shape(work / f"mistral-{options.layers}", options.layers, tokenizer), work / "qpipe"
    words = [*RECIPE, *options.settings.split(), *([f"calib.samples={options.samples}"] if options.samples else [])]
    (given,) = overrides.combinations(overrides.parse([f"model={source}", *words, "until=export"], sweep=False))
    planned, built = (
        make_plan(compose(given, Catalog()), Catalog().mappings())[1],
        build_with_qpipe(source, folder, *words),
    )
    taken = read_json(folder / "build" / "report.json")["stages"]
    stages = {
        name: {"seconds": taken[name]["seconds"], "planned": round(own, 1)} for name, own in planned.seconds.items()
    }
    figures = {**_cost(built), "planned_memory_bytes": round(max(planned.memory.values())), "stages": stages}
    print(json.dumps({"tool": "qpipe", **figures}), flush=True)
    others = (
        {"optimum-cli": partial(build_with_optimum, source, "int4_sym", work / "peer", work)} if options.peer else {}
    )
    for checkout in options.beside:
        others[str(checkout)] = partial(build_with_qpipe, source, folder, *words, checkout=checkout.resolve())
    for name, build in others.items():
        share = round(built.usage.seconds / (other := build()).usage.seconds, 3)
        print(json.dumps({"tool": name, **_cost(other), "qpipe_time_as_a_share": share}), flush=True)
