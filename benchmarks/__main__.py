"""Builds with qpipe and with its peers, and prints one JSON line a build and the ratios between them.

docs/benchmarks.md has the commands behind its figures.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import qpipe.targets.openvino  # noqa: F401  (turns telemetry off, for the peers too)
from benchmarks import families, formats, grades, growth, llama_cpp, packed, recipes, solver
from benchmarks.builds import RECIPES
from qpipe.errors import QpipeError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("benchmarks/work"), help="for environments and builds")
    commands = parser.add_subparsers(required=True)

    def command(run: Callable[[argparse.Namespace, Path], None], real_model: bool = True) -> argparse.ArgumentParser:
        own = commands.add_parser(run.__name__, help=run.__doc__)
        own.set_defaults(run=run)
        if real_model:
            own.add_argument("model", help="as model= takes it")
            own.add_argument("--calibration", default="default", help="as calib.source takes it")
        return own

    own = command(recipes.recipes)
    own.add_argument("--scoring", default="default", help="as verify.source takes it")
    own.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES)[:4])
    own = command(recipes.scale, real_model=False)
    own.add_argument("--layers", nargs="+", type=int, default=[4, 32])
    own.add_argument("--shape", choices=recipes.SHAPES, default="mistral")
    own.add_argument("--folders", nargs="+", default=[], help="checkpoints to use in place of random ones")
    own = command(solver.peers)
    own.add_argument("--scoring", default="default", help="as verify.source takes it")
    own.add_argument("--peers", nargs="*", choices=solver.PEERS, default=list(solver.PEERS))
    own.add_argument("--settings", nargs="*", default=[""], help="one quoted list of qpipe's settings a build")
    own.add_argument("--keep", action="store_true", help="take a peer's figures from an earlier run, if there is one")
    own = command(solver.variants)
    own.add_argument("--scoring", nargs="+", default=["default"], help="as verify.source takes them")
    own.add_argument("--settings", nargs="+", default=[""], help="one quoted list of qpipe's settings a build")
    own = command(solver.estimates, real_model=False)
    own.add_argument("--layers", type=int, default=2)
    own.add_argument("--samples", type=int, help="as calib.samples takes it")
    own.add_argument("--settings", default="", help="a quoted list of qpipe's settings")
    own.add_argument("--tokenizer", type=Path, help="a folder with one; SmolLM2's is downloaded otherwise")
    own.add_argument("--peer", action="store_true", help="time optimum-cli's data-free export too")
    own.add_argument("--beside", nargs="+", type=Path, default=[], help="checkouts of other versions of qpipe to time")
    own = command(llama_cpp.gguf)
    own.add_argument("--scoring", default="default", help="as verify.source takes it")
    own.add_argument("--recipes", nargs="*", default=["q4_k_m"], help="built with calibration")
    own.add_argument("--data-free", nargs="*", default=[], help="recipes built without")
    own.add_argument("--budgets", nargs="*", default=[], help="those of --recipes whose size a budget is given too")
    own = command(llama_cpp.gguf_scale, real_model=False)
    own.add_argument("--layers", nargs="+", type=int, default=[32])
    own.add_argument("--recipes", nargs="+", default=["q4_k_m"])
    own = command(formats.formats)
    own.add_argument("--scoring", default="default", help="as verify.source takes it")
    own.add_argument("--cases", nargs="+", choices=formats.CASES, default=list(formats.CASES))
    command(formats.formats_scale, real_model=False).add_argument("--layers", type=int, default=32)
    own = command(grades.grades, real_model=False)
    own.add_argument("models", nargs="*", help="as model= takes them")
    own.add_argument("--cases", nargs="+", choices=grades.CASES, default=list(grades.CASES))
    command(growth.growth, real_model=False)
    command(families.families, real_model=False).add_argument("folders", nargs="+", type=Path)
    command(families.mixtures, real_model=False)
    command(families.plans, real_model=False)
    command(packed.loaders)
    own = command(packed.int8)
    own.add_argument("--dtypes", nargs="+", choices=("float32", "bfloat16", "float16"), default=["float32", "bfloat16"])
    own.add_argument("--prompts", nargs="+", type=int, default=[32, 512], help="their lengths in tokens")
    own.add_argument("--group-size", type=int, default=-1, help="as quant.group_size takes it")
    own.add_argument("--rounds", type=int, default=5)
    own = command(packed.fp8)
    own.add_argument("--scoring", default="default", help="as verify.source takes it")
    return parser


def main() -> None:
    options = _parser().parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    try:
        options.run(options, options.work.resolve())
    except QpipeError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
