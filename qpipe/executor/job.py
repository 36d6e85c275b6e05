"""A plan -> the files that the stages read: inputs fetched and hashed, and what is in no cache key."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

from qpipe.executor.folder import JobFolder
from qpipe.plan import keys
from qpipe.plan.planner import with_located_tensors
from qpipe.plan.types import Plan
from qpipe.solver.calibration.sources import NAMED_TEXTS
from qpipe.support.files import Json, write_json
from qpipe.support.hashing import file_hash, stamp
from qpipe.support.progress import track
from qpipe.support.reading import fits_page_cache


def _own_mapping(plan: Plan) -> Json | None:
    """One from the user's config folder, which a rebuild elsewhere would not find."""
    mapping = plan.reading.mapping
    return None if mapping is None or mapping.shipped or plan.settings.arch else asdict(mapping)


def _local_paths(plan: Plan) -> dict[str, str]:
    """Where the settings that name local files pointed, from any working folder."""
    own = plan.settings
    named = {"model.id": own.model.id, "model.base": own.model.base, "quant.imatrix": own.quant.imatrix}
    named |= {"calib.source": own.calib.source, "verify.source": own.verify.source}
    paths = {key: Path(value).expanduser() for key, value in named.items() if value and value not in NAMED_TEXTS}
    return {key: str(path.absolute()) for key, path in paths.items() if path.exists()}


def write_job(plan: Plan, stages: tuple[str, ...], job: JobFolder, preflight: Callable[[], object]) -> dict[str, Json]:
    """Fetch and hash the inputs, and write the plan files. Returns each stage's inputs."""
    if missing := [name for name, path in keys.source_files(plan).items() if not path.exists()]:
        preflight()  # a download is too slow to risk
        for name in missing:
            plan.source.fetch(name)
        plan = with_located_tensors(plan)
    files = list(keys.source_files(plan).values())
    stamps = {str(path): stamp(path) for path in files}
    hashed = partial(file_hash, cache=fits_page_cache(sum(plan.weight_files.values())))
    with ThreadPoolExecutor(plan.threads) as pool:
        list(track(pool.map(hashed, files), "hash the source", len(files)))
    read = (("calibrate", plan.calibration), ("verify", plan.scoring))
    used = {stage: text for stage, text in read if text and stage in stages}
    texts = {stage: [str(path) for path in text.source.fetch()] for stage, text in used.items()}
    stamps |= {str(path): stamp(path) for text in used.values() for path in text.image_files}
    stamps |= {name: stamp(Path(name)) for names in texts.values() for name in names}
    inputs = keys.stage_inputs(plan, stages)
    for stage, own in inputs.items():
        write_json(job.inputs(stage), own)
    facts = {
        "source": str(plan.source.folder),
        "texts": texts,
        "task_files": plan.tasks and plan.tasks.files,
        "stamps": stamps,
        "threads": plan.threads,
        "output": str(plan.output),
        "revision": plan.source.revision,
        "method": plan.method_name,
        "settings": asdict(plan.settings),
        "notes": plan.notes,
        "runtimes": {name: asdict(own) for name, own in plan.runtimes.items()},
        "command": plan.command,
        "mapping": _own_mapping(plan),
        "paths": _local_paths(plan),
    }
    write_json(job.facts_file, facts)
    return inputs
