"""Flags, and the help text made from the schema."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import MISSING
from typing import NoReturn

from qpipe import __version__
from qpipe.config.catalog import Catalog
from qpipe.config.schema import Settings
from qpipe.config.typed import leaves
from qpipe.errors import refusal

_DESCRIPTION = """\
Quantize a Hugging Face language model and prove that the build runs.

  qpipe model=smollm2_135m quant=int4_sym target=openvino
  qpipe model=./my-model quant=int4_asym quant.group_size=32 until=plan
  qpipe -m model=smollm2_135m quant=int8,int4_sym

other commands, each with its own --help:
  qpipe list                 the families, by target and recipe
  qpipe verify BUILD model=  grade a build that any tool made
  qpipe compare BUILD ...    rank existing builds, other tools' too
  qpipe reproduce BUILD      rebuild it, and compare the bytes
  qpipe publish BUILD REPO   upload it to the Hub, with a card
  qpipe setup RUNTIME        install vllm, llama.cpp, ollama or mlx, for verify
  qpipe init                 make this git repository a DVC pipeline
  qpipe gc                   free the cache

exit status: 0 done, 2 refused, 3 failed verification, 1 anything else"""

_HEADINGS = {
    "model": "model= is a Hub id, a folder, a GGUF file, or one of:",
    "target": "target= is where the build will run:",
    "quant": "quant= is the recipe:",
    "calib": "calib= is the calibration text, unless calib.source= names your own:",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        hint = "settings are written key=value; " if "key=value" in self.format_usage() else ""
        raise refusal(f"{message}.", f"{hint}see `{self.prog} --help`.")


def _parser() -> Parser:
    parser = Parser("qpipe", description=_DESCRIPTION, formatter_class=argparse.RawTextHelpFormatter, add_help=False)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="a group's option or a setting")
    parser.add_argument("-m", "--multirun", action="store_true", help="run every combination of comma-separated values")
    parser.add_argument(
        "-cd", "--config-dir", action="append", default=[], metavar="DIR", help="your own config folder"
    )
    parser.add_argument(
        "-cn", "--config-name", default="config", metavar="NAME", help="a top-level file in that folder"
    )
    parser.add_argument("-c", "--cfg", action="store_true", help="print the resolved settings")
    parser.add_argument("--version", action="version", version=f"qpipe {__version__}")
    parser.add_argument("-h", "--help", action="store_true", help="print this text")
    return parser


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    arguments = _parser().parse_intermixed_args(words)
    if arguments.cfg and "job" in arguments.overrides:  # Hydra's spelling is `--cfg job`
        arguments.overrides.remove("job")
    return arguments


def purpose_lines(catalog: Catalog, group: str) -> list[str]:
    return [f"  {name:19} {purpose}".rstrip() for name, purpose in catalog.purposes(group).items()]


def help_text(catalog: Catalog) -> str:
    lines = [_parser().format_help().rstrip()]
    for group, heading in _HEADINGS.items():
        lines += ["", heading, *purpose_lines(catalog, group)]
    lines += ["", f"arch= forces one of these descriptions of a model: {', '.join(sorted(catalog.options['arch']))}"]
    lines += ["", "settings, with the defaults that a group's option may change:"]
    for key, _, item in leaves(Settings):
        if "help" in item.metadata:
            default = "" if item.default is MISSING else json.dumps(item.default).strip('"')
            lines.append(f"  {key + '=' + default:35}{item.metadata['help']}")
    return "\n".join(lines)
