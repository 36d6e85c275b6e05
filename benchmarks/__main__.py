"""Builds with qpipe and with its peers, and prints one JSON line a build and the ratios between them.

python -m benchmarks recipes smollm2_135m --calibration CALIB.txt --scoring EVAL.txt
python -m benchmarks scale --layers 4 32
"""

import argparse
import json
import os
import shutil
import subprocess
from dataclasses import asdict
from pathlib import Path

import qpipe.targets.openvino  # noqa: F401  (turns telemetry off, for the peers too)
from benchmarks.builds import RECIPES, Built, build_with_optimum, build_with_qpipe, qpipe_command
from benchmarks.scores import decode_speeds, score, source_logits
from benchmarks.shapes import write_mistral_shape
from qpipe.calibration.sources import find_text
from qpipe.calibration.windows import cut_windows
from qpipe.checkpoint.locate import locate
from qpipe.checkpoint.shards import read_tensors
from qpipe.checkpoint.tokenizer import load_tokenizer
from qpipe.config.catalog import Catalog
from qpipe.config.compose import compose
from qpipe.errors import QpipeError
from qpipe.support.files import Json, read_json

_RATIOS = ("seconds", "memory_bytes", "weight_bytes", "kl", "sdpa", "paged")


def _folder_of(model: str) -> Path:
    source = locate(compose({"model": model}, Catalog()).model)
    for file in {info.file for info in read_tensors(source).values()}:
        source.fetch(file)
    return source.folder


def _show(case: Json, builds: list[Built], figures: list[Json]) -> None:
    """`builds` is qpipe's, then the peer's."""
    rows = [
        {**asdict(built.usage), "weight_bytes": built.weight_bytes, **own}
        for built, own in zip(builds, figures, strict=True)
    ]
    ratios = {key: round(rows[0][key] / rows[1][key], 3) for key in _RATIOS if key in rows[0]}
    for tool, row in zip(("qpipe", "optimum-intel", "qpipe / optimum-intel"), (*rows, ratios), strict=True):
        print(json.dumps({**case, "tool": tool, **row}), flush=True)


def recipes(options: argparse.Namespace, work: Path) -> None:
    """Error, size, cost and speed of each recipe on a real model, and qpipe's verdict on its own build."""
    source = _folder_of(options.model)
    tokenizer, windows = load_tokenizer(source), work / "windows.json"
    calibration = cut_windows(
        find_text("--calibration", options.calibration, "calibration").fetch(), tokenizer, 32, 512
    )
    windows.write_text(json.dumps(tokenizer.batch_decode(calibration.tokens)), "utf-8")
    scoring = cut_windows(find_text("--scoring", options.scoring, "scoring").fetch(), tokenizer, 8, 512).tokens
    expected = source_logits(source, scoring)
    words = (f"calib.source={options.calibration}", "calib.samples=32")
    for recipe in options.recipes:
        own = work / "qpipe"
        builds = [
            build_with_qpipe(source, recipe, own, *words),
            build_with_optimum(source, recipe, work / "peer", work, windows),
        ]
        speeds = decode_speeds([built.folder for built in builds], rounds=7, new_tokens=48)
        figures = [score(built.folder, scoring, expected) | speed for built, speed in zip(builds, speeds, strict=True)]
        verify = qpipe_command(source, recipe, own, *words, "until=verify")
        subprocess.run(
            verify, env=os.environ | {"QPIPE_CACHE": str(own / "cache")}, stdout=subprocess.DEVNULL, check=False
        )
        figures[0]["verify"] = read_json(own / "build" / "report.json")["verify"]["status"]
        _show({"model": options.model, "recipe": recipe}, builds, figures)


def scale(options: argparse.Namespace, work: Path) -> None:
    """Time, memory and temp files at Mistral-7B's shape, and the speed of the results."""
    recipe = "int4_sym_all_layers"
    sources = [Path(folder).resolve() for folder in options.folders] or [
        write_mistral_shape(work / f"mistral-{layers}", layers, _folder_of("smollm2_135m")) for layers in options.layers
    ]
    for source in sources:
        for name in ("qpipe", "peer"):
            shutil.rmtree(work / name, ignore_errors=True)
        _read_through(source)
        own = build_with_qpipe(source, recipe, work / "qpipe")
        _read_through(source)
        builds = [own, build_with_optimum(source, recipe, work / "peer", work)]
        speeds = decode_speeds([built.folder for built in builds], rounds=5, new_tokens=16)
        _show(
            {"layers": read_json(source / "config.json")["num_hidden_layers"], "recipe": recipe}, builds, list(speeds)
        )


def _read_through(source: Path) -> None:
    """Both tools start alike: no write pending, and the source in the page cache as far as it fits."""
    os.sync()
    for path in sorted(source.glob("*.safetensors")):
        with path.open("rb", buffering=0) as file:
            while file.read(2**22):
                pass


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--work", type=Path, default=Path("benchmarks/work"), help="for environments and builds")
    commands = parser.add_subparsers(required=True)
    first = commands.add_parser("recipes", help=recipes.__doc__)
    first.add_argument("model", help="as model= takes it")
    first.add_argument("--calibration", default="default", help="as calib.source takes it")
    first.add_argument("--scoring", default="default", help="as verify.source takes it")
    first.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES)[:4])
    first.set_defaults(run=recipes)
    second = commands.add_parser("scale", help=scale.__doc__)
    second.add_argument("--layers", nargs="+", type=int, default=[4, 32])
    second.add_argument("--folders", nargs="+", default=[], help="checkpoints to use in place of random ones")
    second.set_defaults(run=scale)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    try:
        options.run(options, options.work.resolve())
    except QpipeError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
