"""What each target does with each family and recipe, found by planning a family's usual config."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from qpipe.config.catalog import Catalog
from qpipe.config.compose import compose
from qpipe.config.mapping import Mapping
from qpipe.config.schema import Settings
from qpipe.errors import Findings
from qpipe.model.info import ModelInfo
from qpipe.model.known import in_transformers
from qpipe.model.mapped.matching import mapped_info
from qpipe.model.mapped.resolve import make_spec
from qpipe.plan.recipe import check_recipe, choose_method
from qpipe.targets import load_target, target_class
from qpipe.targets.base import Request


@dataclass(frozen=True)
class Support:
    recipes: list[str]
    remarks: list[str]  # what the plan would say of this family, and not of every model


def support_table(catalog: Catalog, device: str | None) -> list[tuple[Mapping, dict[str, Support]]]:
    """By mapping and target."""
    chosen = {"model.id": "any", "until": "export"} | ({"target.device": device} if device else {})
    quants = [compose({**chosen, "quant": quant}, catalog).quant for quant in catalog.options["quant"]]
    targets = {target: compose({**chosen, "target": target}, catalog) for target in catalog.options["target"]}
    kinds = {name: replace(own.target, name="") for name, own in targets.items()}
    named = {own for name, own in kinds.items() if name == own.format}  # so not the runtimes' names for them
    targets = {name: own for name, own in targets.items() if name == own.target.format or kinds[name] not in named}
    jobs = {target: [replace(own, quant=quant) for quant in quants] for target, own in targets.items()}
    mappings = sorted(catalog.mappings(), key=lambda mapping: mapping.name)
    return [(mapping, _by_target(mapping, jobs)) for mapping in mappings]


def _by_target(mapping: Mapping, jobs: dict[str, list[Settings]]) -> dict[str, Support]:
    info = cache(lambda: mapped_info(make_spec(mapping.usual, mapping, Findings())))
    return {target: _support(mapping, info, own) for target, own in jobs.items()}


def _support(mapping: Mapping, info: Callable[[], ModelInfo], jobs: list[Settings]) -> Support:
    layout = target_class(jobs[0].target.format).layout
    if mapping.wraps:
        cut = [
            own
            for own in mapping.model_types
            if not (own in layout.vision_types or (layout.runs_class and in_transformers(own)))
        ]
        which = f"{', '.join(cut)}: " if len(cut) < len(mapping.model_types) else ""
        return Support([], [f"{which}text-only, with model.text_only=true."] if cut else [])
    is_cut = mapping.names and mapping.names.vision and layout.vision_types.isdisjoint(mapping.model_types)
    recipes, remarks = [], ["text-only, with model.text_only=true."] if is_cut else []
    for settings in jobs:
        own, general, quant = Findings(), Findings(), settings.quant
        with own.collect():
            target = load_target(settings.target, quant.kv_cache)
            check_recipe(quant, layout, own)
            choose_method(quant, target)[1].check(quant, own)
            target.check(Request(settings), general)
            for note in own.notes:
                general.note(note)
            target.check_model(info(), own)
            target.check(Request(settings, info=None if own.problems else info()), own)
        recipes += [] if own.problems else [quant.name]
        remarks += [problem.cause for problem in own.problems if problem not in general.problems]
        remarks += [note for note in own.notes if note not in general.notes]
    return Support(sorted(recipes), list(dict.fromkeys(remarks)))
