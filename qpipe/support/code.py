"""Hashes of qpipe's own code: of all of it, or of what some modules can run."""

import ast
import hashlib
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path

_ROOT = Path(__file__).parent.parent


def _path(module: str) -> Path | None:
    base = _ROOT.joinpath(*module.split(".")[1:])
    return next((path for path in (base / "__init__.py", base.with_suffix(".py")) if path.is_file()), None)


def _walk(body: list[ast.AST], function: str) -> Iterator[tuple[str, str]]:
    for node in body:
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "qpipe":
            yield from (
                (function, name) for name in (str(node.module), *(f"{node.module}.{own.name}" for own in node.names))
            )
        elif isinstance(node, ast.Import):
            yield from ((function, own.name) for own in node.names if own.name.startswith("qpipe."))
        elif not (
            isinstance(node, ast.expr) or (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING")
        ):
            yield from _walk(
                list(ast.iter_child_nodes(node)),
                function or getattr(node, "name", "") * isinstance(node, ast.FunctionDef),
            )


@cache
def _imports(path: Path) -> list[tuple[str, str]]:
    """Each with the function that it is in, or ""."""
    return list(_walk([*ast.parse(path.read_bytes()).body], ""))


def imported_by(modules: Collection[str], skipped: Collection[str] = ()) -> dict[str, Path]:
    """The modules and all that they import, at the top or in any function but those named in `skipped`."""
    found, left = dict[str, Path](), list(modules)
    while left:
        if (module := left.pop()) and module not in found and (path := _path(module)):
            found[module] = path
            left += [module.rpartition(".")[0], *(name for function, name in _imports(path) if function not in skipped)]
    return dict(sorted(found.items()))


def _hash(paths: Collection[Path]) -> str:
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()[:32]


@cache
def code_hash(*modules: str, skipped: tuple[str, ...] = ()) -> str:
    return _hash(imported_by(modules, skipped).values())


@cache
def code_version() -> str:
    return _hash([*sorted(_ROOT.rglob("*.py")), *sorted(_ROOT.glob("kernels/*.py"))])  # rglob follows no link
