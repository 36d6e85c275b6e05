"""Error compensation between rows, and the Hessians of the model's KL that guide it."""

import weakref

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from qpipe.checkpoint.tensors import map_file
from qpipe.evaluate.reference import dequantized_reference
from qpipe.evaluate.scores import divergence
from qpipe.formats import IntegerFormat, format_of
from qpipe.formats.base import record_of
from qpipe.solver import costs, guidance
from qpipe.solver.cholesky import act_order, factorize
from qpipe.solver.compensation import Schedule
from qpipe.solver.hessians import Hessians
from qpipe.solver.matrix import Matrix
from qpipe.solver.methods import TOKENS_FILE
from qpipe.solver.rounding import round_matrix
from tests.running import Build, hashes, refused
from tests.test_new_families import CT
from tests.test_solver_parts import correlated, workers  # noqa: F401
from tests.zoo import reference_logits, write_tiny

TEXT, GUIDED = ("calib.samples=24", "calib.seq_len=128", "quant.solver.device=cpu"), "quant.solver.guidance=true"
FORMATS = [
    IntegerFormat(4, True, 32),
    IntegerFormat(4, False),
    format_of(record_of(4, False, 32, block="q4_k")),
    format_of(record_of(8, True, -1, fp8=True)),
]


def rounding_errors(fmt, guide, workers):  # noqa: F811
    """Against weights that the drift leads to, and whitened by the inputs."""
    torch.manual_seed(1)
    inputs, weights, moved = correlated(2000, 256), torch.randn(192, 256), 0.05 * torch.randn(192, 256)
    hessian, group = inputs.T @ inputs, fmt.group(256)
    factor = factorize(hessian, act_order(hessian.diagonal(), group), 0.01, workers)
    matrix, seen = Matrix(fmt, 192, weights.__getitem__, True, 6.0, guide), Hessians(hessian, moved @ hessian)
    found = round_matrix(matrix, Schedule(factor, group), seen, True, workers)
    return (torch.from_numpy(found.weight.floats()) - weights - moved) @ inputs.T


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_rows_make_up_for_each_other(workers, fmt):  # noqa: F811
    tiles = torch.stack([own.T @ own for own in (correlated(900, 96), correlated(900, 96))])
    plain, guided = (rounding_errors(fmt, guide, workers) for guide in (None, tiles))
    before, after = ((torch.block_diag(*tiles) @ own * own).sum() for own in (plain, guided))
    assert after < 0.7 * before


@pytest.mark.parametrize("tile", [torch.eye(96), torch.zeros(96, 96), torch.full((96, 96), torch.nan)])
def test_a_guide_that_says_nothing_changes_no_error(workers, tile):  # noqa: F811
    plain, guided = (rounding_errors(FORMATS[0], own, workers) for own in (None, tile.repeat(2, 1, 1)))
    assert float(guided.norm()) == pytest.approx(float(plain.norm()), rel=0.01)


def test_the_guides_are_those_of_transformers_own_gradients(tiny):
    build = Build(tiny, *TEXT, GUIDED, until="quantize")
    files = (build.root / "quantize.work" / "guidance").iterdir()
    found = {name: torch.tensor(own[0]) for path in files for name, own in map_file(path).items()}
    model, expected = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32), {}

    def watch(name):
        def add(inputs, gradients):
            sizes = inputs.detach().norm(dim=2, keepdim=True)
            own = gradients * sizes / gradients.norm(dim=2, keepdim=True).sqrt().clamp(min=1e-9)
            expected[name] = own.flatten(0, 1).T @ own.flatten(0, 1)

        return lambda _, given, outputs: outputs.register_hook(lambda own: add(given[0], own)) and None

    for name in found:
        model.get_submodule(name.removesuffix(".weight")).register_forward_hook(watch(name))
    logits = model(torch.tensor(map_file(build.root / "calibrate" / TOKENS_FILE)["tokens"])).logits.flatten(0, 1)
    drawn = torch.multinomial(logits.softmax(1), 1, generator=torch.Generator().manual_seed(0))[:, 0]
    torch.nn.functional.cross_entropy(logits, drawn, reduction="sum").backward()
    assert len(found) == 7 * model.config.num_hidden_layers
    for name, own in found.items():  # other tokens were drawn
        assert torch.cosine_similarity(own.tril(-1).flatten(), expected[name].tril(-1).flatten(), 0) > 0.4, name


@pytest.mark.parametrize("kind", ["phi3", "gpt2", "qwen3_moe", "gemma3n_text"])
def test_guidance_lowers_the_kl_with_fused_transposed_and_other_layers(tmp_path, kind):
    model = write_tiny(kind, tmp_path / "m")
    builds = [Build(model, CT, *TEXT, *words, until="quantize") for words in ((), (GUIDED,))]
    tokens = np.array(map_file(builds[0].root / "calibrate" / TOKENS_FILE)["tokens"][::3])
    expected, runs = (
        [reference_logits(model, own) for own in tokens],
        (dequantized_reference(own.model, tokens, False) for own in builds),
    )
    plain, guided = (sum(divergence(own, run.logits(at)) for at, own in enumerate(expected)) for run in runs)
    assert guided < plain


@pytest.mark.parametrize("damaged", [False, True])
def test_a_killed_pass_goes_on_at_its_wave_to_the_same_bytes_on_other_threads(tiny, monkeypatch, damaged):
    monkeypatch.setattr(costs, "wave_tokens", lambda gpu: 1024)
    whole, saves, save = Build(tiny, *TEXT, GUIDED, "threads=1", until="quantize"), [], guidance.save_tensors
    resumed = Build(tiny, *TEXT, GUIDED, "threads=3", until="calibrate")

    def saving(path, tensors, facts):
        saves.append(facts["waves"])
        if saves == [1, 1, 2, 2]:
            raise KeyboardInterrupt
        save(path, tensors, facts)

    monkeypatch.setattr(guidance, "save_tensors", saving)
    with pytest.raises(KeyboardInterrupt):
        resumed.run("quantize")
    if damaged:
        with (resumed.root / "quantize.work" / "guidance" / "1.safetensors").open("r+b") as file:
            file.seek(-9, 2)
            file.write(b"damage")
    resumed.run("quantize")
    assert saves[4:] == ([1, 2, 2, 3, 3] if damaged else [2, 3, 3])
    assert hashes(resumed.root / "quantize") == hashes(whole.root / "quantize")


def test_a_wave_is_freed_before_the_one_after_the_next(tiny, monkeypatch):
    lanes, alive, run = [], [], guidance.there_and_back

    def counting(own, *rest):
        alive.append(sum(lane() is not None for lane in lanes))
        lanes.extend(map(weakref.ref, own))
        return run(own, *rest)

    monkeypatch.setattr(costs, "wave_tokens", lambda gpu: 512)
    monkeypatch.setattr(guidance, "there_and_back", counting)
    Build(tiny, *TEXT, GUIDED, until="quantize")
    assert len(lanes) == 24 and max(alive) <= 4


def test_guidance_needs_error_compensation(tiny):
    assert "set quant.solver.feedback=true" in refused(tiny, GUIDED, "quant.method=awq")
