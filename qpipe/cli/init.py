"""`qpipe init`: makes the git repository in this folder a DVC pipeline of qpipe's stages."""

import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from qpipe import errors
from qpipe.cli.arguments import parse_arguments
from qpipe.config import overrides
from qpipe.config.catalog import Catalog
from qpipe.config.compose import compose
from qpipe.config.schema import STAGES
from qpipe.errors import Findings, failure, one_line, refusal
from qpipe.executor.pipeline import FOLDER, IGNORED, METRICS, PARAMS, check_for_dvc, params_text, pipeline_text
from qpipe.support.files import write_text

USAGE = """usage: qpipe init [--config-dir DIR] [key=value ...]

Writes dvc.yaml and params.yaml for these settings in the git repository here, and sets DVC up if need be."""
_DEFAULTS = {"model": "smollm2_135m", "quant": "int4_sym", "target": "openvino"}


def init_command(words: Sequence[str]) -> int:
    arguments = parse_arguments(words)
    if arguments.help:
        print(USAGE)
        return errors.DONE
    if arguments.multirun or arguments.config_name != "config":
        raise refusal("a pipeline has one set of settings, in params.yaml.", "give them as key=value.")
    (given,) = overrides.combinations(overrides.parse(arguments.overrides, sweep=False))
    values = {key: own for key, own in _DEFAULTS.items() if key != "model" or "model.id" not in given} | given
    check_for_dvc(compose(values, Catalog(arguments.config_dir)))
    files = {
        "dvc.yaml": pipeline_text(),
        PARAMS: params_text(values, arguments.config_dir),
        f"{FOLDER}/.gitignore": IGNORED,
    }
    folders = (Path.cwd(), *Path.cwd().parents)
    root = next((folder for folder in folders if (folder / ".git").exists()), None)
    _check_free(root, files)
    assert root is not None
    if not any((folder / ".dvc").is_dir() for folder in folders[: folders.index(root) + 1]):
        _dvc("init", "--quiet", *([] if root == Path.cwd() else ["--subdir"]))
        for key, value in (
            ("core.analytics", "false"),
            ("core.check_update", "false"),
            ("cache.type", "hardlink,copy"),
        ):
            _dvc("config", key, value)
    for name, text in files.items():
        write_text(Path(name), text)
    print(f"wrote {', '.join(files)}. Commit them, then:\n")
    print("  dvc repro\n  dvc exp run -S quant.option=int4_asym -S quant.group_size=32\n  dvc metrics diff")
    return errors.DONE


def _check_free(root: Path | None, files: dict[str, str]) -> None:
    findings, elsewhere = Findings(), "move it away, or run `qpipe init` in a new folder of the repository."
    if root is None:
        findings.refuse(f"{Path.cwd()} is not in a git repository.", "run `git init` first.")
    for name, text in files.items():
        if Path(name).exists() and not (Path(name).is_file() and Path(name).read_bytes() == text.encode()):
            findings.refuse(f"{name} exists, and would be overwritten.", elsewhere)
    if root and (rule := _ignoring_rule(f"{FOLDER}/")):
        cause = f"git ignores {FOLDER}/ (by {rule}), so {METRICS} could not be committed."
        findings.refuse(cause, f"remove that line: {FOLDER}/.gitignore will ignore the rest of the folder.")
    if Path(FOLDER).is_file():
        findings.refuse(f"{FOLDER} is a file.", elsewhere)
    for name in () if Path("dvc.yaml").exists() else ("plan", *STAGES, METRICS):
        if Path(FOLDER, name).exists():
            findings.refuse(f"{FOLDER}/{name} exists, and DVC would replace it.", elsewhere)
    findings.raise_problems()


def _ignoring_rule(folder: str) -> str:
    """The file and line by which git ignores a folder as a whole."""
    if not shutil.which("git"):
        return ""
    done = subprocess.run(["git", "check-ignore", "--verbose", folder], capture_output=True, text=True, check=False)
    file, line, pattern = (done.stdout or "::!").split(":", 2)
    return "" if pattern.startswith("!") or file.endswith(f"{folder}.gitignore") else f"{file}, line {line}"


def _dvc(*words: str) -> None:
    done = subprocess.run([sys.executable, "-P", "-m", "dvc", *words], capture_output=True, text=True, check=False)
    if done.returncode:
        raise failure(
            f"`dvc {words[0]}` failed: {one_line(ValueError(done.stderr))}", "correct that, and run `qpipe init` again."
        )
