"""The solver's pieces against plain linear algebra."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qpipe.quantization.budget import Budget, fused_sets, spend
from qpipe.quantization.grid import BACKUP, Grid
from qpipe.quantization.solver import layers, uniform
from qpipe.quantization.solver.coding import Schedule
from qpipe.quantization.solver.driver import spread_out
from qpipe.quantization.solver.factor import coding_order, damped_diagonal, factorize
from qpipe.quantization.solver.matrix import Matrix
from qpipe.quantization.solver.moments import Moments, Seen, measure
from qpipe.quantization.solver.techniques import Techniques
from qpipe.quantization.solver.workers import open_workers
from tests.running import plan_of

ALL = Techniques(feedback=True, correction=1, search=True, balance=True, weighting=True)
GRIDS = [Grid(4, True, 32), Grid(4, False, 6), Grid(4, True), Grid(4, False, 192), BACKUP, Grid(8, True)]


@pytest.fixture
def workers():
    torch.manual_seed(0)
    with open_workers(2, gpu=False) as opened:
        yield opened


def correlated(tokens, width):
    return torch.randn(tokens, 24) @ torch.randn(24, width) + torch.randn(tokens, width)


def damped(hessian, damping):
    return hessian + torch.diag(damped_diagonal(hessian, damping) - hessian.diagonal())


def test_moments_are_the_plain_products(workers):
    inputs, targets, weight = torch.randn(4800, 200), torch.randn(2400, 30), torch.randn(30, 200)
    seen = measure(
        lambda rows: (inputs[rows], targets[rows] if rows.start < 2400 else None), 4800, 2400, workers, weight
    )
    for moments, followed, rest in (
        (seen.held, np.s_[:300], np.s_[2400:2700]),
        (seen.fit, np.s_[300:2400], np.s_[2700:]),
    ):
        own, every = inputs[followed], torch.cat([inputs[followed], inputs[rest]])
        torch.testing.assert_close(moments.hessian, every.T @ every, atol=0.01, rtol=1e-4)
        cross = (targets[followed] - own @ weight.T).T @ own * 2**0.5
        torch.testing.assert_close(moments.cross, cross, atol=0.05, rtol=1e-4)


def test_the_blocked_factor_is_choleskys(workers):
    inputs, order = correlated(500, 300), torch.randperm(300)
    hessian = inputs.T @ inputs
    factor, wanted = factorize(hessian, order, 0.1, workers), damped(hessian, 0.1)[order][:, order]
    torch.testing.assert_close(factor.lower, torch.linalg.cholesky(wanted), atol=1e-2, rtol=1e-3)
    rows = torch.randn(5, 300)
    torch.testing.assert_close(factor.unwhiten(factor.whiten(rows @ wanted)), rows, atol=1e-3, rtol=1e-3)
    assert factorize(torch.ones(4, 4) * 3 - 2 * torch.eye(4), torch.arange(4), 0.1, workers) is None


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_coding_reports_its_true_loss_and_stores_what_it_computed(workers, grid):
    inputs, weights, coder = correlated(900, 384), torch.randn(20, 384), uniform.UniformCoder(grid, 8)
    hessian, channels, group = inputs.T @ inputs, torch.rand(384) + 0.5, coder.group(384)
    factor = factorize(hessian, coding_order(hessian.diagonal(), group), 0.1, workers)
    coded = Schedule(factor, group, channels).code(weights, None, coder)
    error = coded.values - weights
    assert coded.loss == pytest.approx(float((error @ damped(hessian, 0.1) * error).sum()), rel=1e-2)
    stored = torch.from_numpy(coder.pack(coded.codes, coded.fitted).floats())
    torch.testing.assert_close(stored / channels, coded.values, atol=1e-5, rtol=1e-5)


def test_correction_moves_the_weights_to_the_least_squares_fit(workers):
    inputs, weights, wanted = torch.randn(4000, 64), torch.randn(16, 64), torch.randn(16, 64)
    hessian, coder = inputs.T @ inputs, uniform.UniformCoder(BACKUP, 1)
    schedule = Schedule(factorize(hessian, torch.randperm(64), 1e-4, workers), 64)
    assert (schedule.code(weights, (wanted - weights) @ hessian, coder).values - wanted).abs().max() < 0.05


@pytest.mark.parametrize(("width", "candidates", "fed"), [*itertools.product((1, 6, 128), (1, 5, 16), (False, True))])
def test_the_compiled_step_equals_the_kernels_reference(width, candidates, fed):
    pytest.importorskip("triton")
    from qpipe.kernels.solver_checks import random_group, share_differing
    from qpipe.kernels.solver_step import solver_step_reference

    torch.manual_seed(0)
    group = random_group(131, width, candidates, fed, torch.device("cpu"))
    assert share_differing(uniform.step(*group), solver_step_reference(*group)) < 0.01


def solved(workers, fit, held):
    weights = torch.randn(48, 128)
    seen = Seen(Moments(fit.T @ fit, None), Moments(held.T @ held, None), len(fit) + len(held))
    return layers.solve([Matrix(Grid(4, True, 32), 48, weights.__getitem__)], seen, None, ALL, workers).facts[0]


def test_feedback_is_kept_only_where_it_wins_on_held_back_tokens(workers):
    inputs = correlated(2000, 128)
    assert solved(workers, inputs[:1750], inputs[1750:])["damping"] in layers.DAMPINGS
    misled = solved(workers, inputs, torch.randn(250, 128))
    assert misled["damping"] is None and misled["met"] == ["plainer_won"]


def test_the_damping_follows_how_far_the_held_back_tokens_differ(workers):
    inputs = correlated(4000, 128)
    fit, held = inputs[:2000], inputs[2000:]
    assert solved(workers, fit, held)["damping"] < solved(workers, fit, held + 3 * torch.randn_like(held))["damping"]


def test_held_back_windows_come_from_all_over_the_text():
    assert sorted(spread_out(np.arange(32))[:4]) == [0, 8, 16, 24]
    assert sorted(spread_out(np.arange(7))) == list(range(7))


def test_a_budget_is_spent_as_well_as_any_choice_could(tiny):
    spec, ladder = plan_of(tiny).spec, (Grid(4, True), Grid(4, True, 32), BACKUP)
    sets = fused_sets(spec)[:5]
    modules = [module for fused in sets for module in fused]

    def size(chosen):
        return sum(chosen[module.name].size(module.shape) for module in modules)

    every = [
        {module.name: grid for fused, grid in zip(sets, grids, strict=True) for module in fused}
        for grids in itertools.product(ladder, repeat=len(sets))
    ]
    sizes = [size(chosen) for chosen in every]

    @given(st.integers(0, 2**32), st.integers(min(sizes), max(sizes) - 1))
    def check(seed, limit):
        random = np.random.default_rng(seed)
        losses = {module.name: dict(zip(ladder, random.random(3), strict=True)) for module in modules}

        def loss(chosen):
            return sum(losses[name][grid] for name, grid in chosen.items())

        found = spend(spec, Budget(limit, dict.fromkeys(losses, ladder)), losses)
        assert found in every and size(found) <= limit
        assert loss(found) == pytest.approx(
            min(loss(one) for one, own in zip(every, sizes, strict=True) if own <= limit)
        )

    check()
