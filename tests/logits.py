"""An unquantized build against logits that come from elsewhere."""

from collections import Counter

import numpy as np
import openvino as ov
import pytest
import torch

from qpipe.checkpoint.tensors import map_file
from qpipe.evaluate.reference import source_reference
from qpipe.model.opening import open_mapped, open_model
from qpipe.model.probe import find_structure
from qpipe.model.stream import StreamedPass, Weights
from qpipe.solver.methods.smoothquant import Smoothed
from qpipe.solver.smoothing import Inputs
from qpipe.targets.openvino.pipelines import EXACT, fixed_length, modes_of, open_pipeline
from qpipe.targets.openvino.scorer import read_graph
from tests.running import Build

TOKENS = np.random.default_rng(0).integers(5, 260, 40)


def assert_streams(build, expected, source=None, atol=2e-4):
    """On the code that is the reference, and on the mapping's."""
    source = source or build.stage("load").model()
    streamed = source_reference(source, source.floats, TOKENS[None], build.root / "memo.safetensors").logits(0)
    np.testing.assert_allclose(streamed, expected, atol=atol)
    if source.info.spec:
        mapped = StreamedPass(Weights(open_mapped(source), source.floats)).forward(torch.tensor(TOKENS)[None])
        np.testing.assert_allclose(mapped[0], expected, atol=atol)


def assert_reads_as(model, expected, *words, folders=()):
    build = Build(model, "quant=none", *words, folders=folders)
    assert_streams(build, expected)
    assert_exports(build, expected)
    return build


def assert_exports(build, expected):
    """A left-padded prompt beside a full one, then decoding from the cache."""
    request = ov.Core().compile_model(read_graph(build.folder), "CPU", EXACT).create_infer_request()
    ids = np.stack([TOKENS[:36], np.concatenate([np.zeros(6, int), TOKENS[:30]])])
    mask, beams = (ids != 0).astype(np.int64), np.array([0, 1], np.int32)
    inputs = {"input_ids": ids, "position_ids": np.maximum(mask.cumsum(1) - 1, 0), "beam_idx": beams}
    logits = request.infer(inputs | {"attention_mask": mask})[0]
    np.testing.assert_allclose(logits[0], expected[:36], atol=1e-3)
    np.testing.assert_allclose(logits[1, 6:], expected[:30], atol=1e-3)
    for step in range(3):
        mask, at = np.pad(mask, ((0, 0), (0, 1)), constant_values=1), np.array([36 + step, 30 + step])
        inputs |= {"input_ids": TOKENS[at, None], "position_ids": at[:, None], "attention_mask": mask}
        np.testing.assert_allclose(request.infer(inputs)[0][:, 0], expected[at], atol=1e-3)


def assert_generates(build, logits_of, modes=("sdpa", "paged")):
    """In every mode, each token is the reference's own choice."""
    assert modes_of(build.folder, "CPU") == modes
    for mode in modes:
        pipeline = open_pipeline(build.folder, mode, "CPU", 1, EXACT)
        (tokens,) = pipeline.generate(ov.Tensor(TOKENS[None, :30].copy()), fixed_length(10)).tokens
        steps = logits_of(np.concatenate([TOKENS[:30], tokens]))[29:-1]
        assert steps[np.arange(10), tokens] == pytest.approx(steps.max(1), abs=1e-3), mode


def kernels_of(build):
    """What the CPU plugin makes of the graph."""
    graph = ov.Core().compile_model(read_graph(build.folder), "CPU", EXACT).get_runtime_model()
    return Counter(node.get_rt_info()["layerType"].astype(str) for node in graph.get_ops())


def smoothed(build, alpha):
    """The float tensors that SmoothQuant's folds change, from a calibrated build."""
    source, changed = build.stage("load").model(), {}
    folds = find_structure(open_model(source)).folds
    for index in range(len(source.info.blocks)):
        stored = map_file(build.root / "calibrate" / f"block-{index:04}.safetensors")
        block = Smoothed(source, {name: Inputs(*rows) for name, rows in stored.items()})
        for fold in (own for own in folds if source.info.by_weight[own.consumers[0]].block == index):
            block.add(fold, build.plan.formats, [alpha])
        changed |= {name: block.floats(name) for name in block.changed}
    return changed
