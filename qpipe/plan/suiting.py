"""Whether a target takes a model, and if not, which do."""

from collections.abc import Callable
from functools import cache, partial

from qpipe.config.schema import TargetSettings
from qpipe.errors import Findings, Problem
from qpipe.model.info import ModelInfo
from qpipe.plan.reading import Attempt, Reader
from qpipe.targets import load_target, target_names
from qpipe.targets.base import Target


def _checked(target: Target | None, info: ModelInfo | None) -> Findings:
    findings = Findings()
    if target and info:
        with findings.collect():
            target.check_model(info, findings)
    return findings


def _way(target: Target | None) -> tuple[bool, frozenset[str], frozenset[str]]:
    if target is None:
        return False, frozenset(), frozenset()
    return target.layout.runs_class, target.layout.surveyed_types, target.layout.vision_types


def read_for(reader: Reader, target: Target | None, may_infer: bool, findings: Findings) -> tuple[Attempt, bool]:
    """Also whether the target takes the model, as far as that could be read."""
    attempt = reader.read(*_way(target), may_infer)
    checked = _checked(target, attempt.info)
    problems = [*attempt.findings.problems, *checked.problems]
    if target and not (attempt.info or attempt.is_final) and (lacking := target.layout.lacking(reader.language_type)):
        problems = [lacking]
    is_damaged = attempt.info is not None and attempt.reading is None
    if target and problems and not is_damaged:
        others = _taking(cache(partial(reader.read, may_infer=True)), target)
        if others:
            first = problems[0]
            listed = " or ".join(filter(None, [", ".join(others[:-1]), others[-1]]))
            problems[0] = Problem(
                first.cause if "target=" in first.cause else f"target={target.settings.name}: {first.cause}",
                f"set a target that takes this model as it is: {listed}. Or {first.fix}",
            )
    findings.problems += problems
    findings.notes += [*attempt.findings.notes, *checked.notes]
    return attempt, not checked.problems


def _taking(read: Callable[[bool, frozenset[str], frozenset[str]], Attempt], refusing: Target) -> list[str]:
    found = []
    for name in (name for name in target_names() if name != refusing.settings.format):
        target = load_target(TargetSettings(name))
        if refusing.layout.runs_class and target.layout.runs_class:  # they read it alike
            continue
        attempt = read(*_way(target))
        if attempt.reading and not (attempt.findings.problems or _checked(target, attempt.info).problems):
            found.append(name)
    return found
