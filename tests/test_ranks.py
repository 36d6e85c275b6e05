"""quant.solver.processes, with CPU processes in the place of GPUs."""

import numpy as np
import psutil
import pytest
import torch

from qpipe.errors import QpipeError, failure
from qpipe.solver import blocks, method
from qpipe.solver.hessians import Hessians, Statistics
from qpipe.solver.pooling import pooled, unreached
from qpipe.solver.ranks import open_ranks
from qpipe.support.gpu import Gpu
from tests.models import make_model
from tests.running import Build, hashes, plan_of, refused
from tests.test_new_families import CT, error_of
from tests.zoo import write_tiny

TEXT, TWO = ("calib.samples=16", "calib.seq_len=64", "quant.solver.device=cpu"), "quant.solver.processes=2"


def test_two_processes_see_all_the_samples_and_resume_to_the_same_bytes(tmp_path, monkeypatch):
    model, solve, seen, stops = make_model(tmp_path / "m", num_hidden_layers=3), blocks.solve, [], []
    group, lanes = blocks.BlockSolver.solve_group, []

    def watched_group(self, linears, waiting):
        if stops and linears[0].block == 2:
            raise KeyboardInterrupt(stops.pop())
        lanes.append((linears[0].block, len(waiting.lanes)))
        return group(self, linears, waiting)

    def watched(matrices, own, *rest):
        seen.append((own.tokens, own.fit.hessian + own.held.hessian))
        return solve(matrices, own, *rest)

    monkeypatch.setattr(blocks, "solve", watched)
    monkeypatch.setattr(blocks.BlockSolver, "solve_group", watched_group)
    one, (first_of_one, lanes_of_one) = Build(model, *TEXT, until="quantize"), (seen[1], lanes[0][1])
    seen.clear(), lanes.clear()
    two = Build(model, *TEXT, TWO, until="quantize")
    assert 2 * lanes[0][1] == lanes_of_one and seen[1][0] == first_of_one[0] == 16 * 64
    torch.testing.assert_close(seen[1][1], first_of_one[1], rtol=1e-2, atol=1e-3 * float(seen[1][1].max()))
    assert error_of(two, model) < 1.25 * error_of(one, model)

    resumed = Build(model, *TEXT, TWO, "threads=4", until="calibrate")
    stops.append(1)
    with pytest.raises(KeyboardInterrupt):
        resumed.run("quantize")
    assert not [own for own in psutil.Process().children() if "serve()" in " ".join(own.cmdline())]
    lanes.clear()
    resumed.run("quantize")
    assert {block for block, _ in lanes} <= {1, 2, None} and hashes(resumed.root / "quantize") == hashes(
        two.root / "quantize"
    )


def test_a_mixture_whose_experts_only_one_process_reaches(tmp_path):
    model, words = write_tiny("qwen3_moe", tmp_path / "m"), (CT, "calib.samples=2", "calib.seq_len=3", TEXT[2])
    one, two = (Build(model, *words, *own, until="quantize").model.layers for own in ((), (TWO,)))
    missed = [{name for name in own if "unreached" in own[name]["met"] and "layers.0" in name} for own in (one, two)]
    assert one.keys() == two.keys() and missed[0] == missed[1]


def sums_of(ranks):
    """The first rank has seen nothing, and only the last has followed the source."""
    own = [
        Hessians(torch.full((2, 2), 1.0 * ranks.number), torch.ones(3, 2) if ranks.number == 2 else None) for _ in "ab"
    ]
    return pooled(Statistics(*own, 10) if ranks.number else unreached(2, torch.device("cpu")), ranks)


def test_sums_are_pooled_whatever_each_rank_saw():
    with open_ranks(3, False, sums_of) as ranks:
        found = sums_of(ranks)
    assert found.tokens == 20
    for own in (found.fit, found.held):
        assert np.array_equal(own.hessian, np.full((2, 2), 3)) and np.array_equal(own.cross, np.ones((3, 2)))


def gives_up(ranks):
    raise failure("the GPU is full.", "free some.")


def is_killed(ranks):
    psutil.Process().kill()


@pytest.mark.parametrize(("follow", "said"), [(gives_up, "the GPU is full"), (is_killed, "processes ended early")])
def test_the_end_of_another_process_is_an_error_and_no_wait(follow, said):
    with pytest.raises(QpipeError, match=said), open_ranks(2, False, follow) as ranks:
        ranks.add_up(torch.ones(3))


def test_the_plan_counts_the_gpus(tiny, monkeypatch):
    monkeypatch.setattr(method, "find_gpu", lambda: Gpu("H100", 90, 2))
    assert "set quant.solver.processes=2" in refused(tiny, "quant.solver.processes=3")
    assert f"{TWO} would share" in str(plan_of(tiny).notes) and "would share" not in str(plan_of(tiny, TWO).notes)
