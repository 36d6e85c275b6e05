"""The solver's pieces against plain linear algebra."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qpipe.formats import (
    FALLBACK,
    IntegerFormat,
)
from qpipe.formats.integer import searching
from qpipe.solver import layers
from qpipe.solver.budget import Budget, fused_sets, spend
from qpipe.solver.cholesky import act_order, damped_diagonal, factorize
from qpipe.solver.compensation import Schedule
from qpipe.solver.hessians import Hessians, Statistics, measure
from qpipe.solver.matrix import Matrix
from qpipe.solver.techniques import Techniques
from qpipe.solver.workers import open_workers
from qpipe.support.spacing import spread
from tests.running import plan_of

ALL = Techniques(feedback=True, correction=1, search=True, balance=True, weighting=True)
FORMATS = [
    IntegerFormat(4, True, 32),
    IntegerFormat(4, False, 6),
    IntegerFormat(4, True),
    IntegerFormat(4, False, 192),
    FALLBACK,
    IntegerFormat(8, True),
]


@pytest.fixture
def workers():
    torch.manual_seed(0)
    with open_workers(2, gpu=False) as opened:
        yield opened


def correlated(tokens, width):
    return torch.randn(tokens, 24) @ torch.randn(24, width) + torch.randn(tokens, width)


def damped(hessian, damping):
    return hessian + torch.diag(damped_diagonal(hessian, damping) - hessian.diagonal())


def test_hessians_are_the_plain_products(workers):
    inputs, targets, weight = torch.randn(4800, 200), torch.randn(2400, 30), torch.randn(30, 200)
    seen = measure(
        lambda rows: (inputs[rows], targets[rows] if rows.start < 2400 else None), 4800, 2400, workers, weight
    )
    for sums, followed, rest in (
        (seen.held, np.s_[:300], np.s_[2400:2700]),
        (seen.fit, np.s_[300:2400], np.s_[2700:]),
    ):
        own, every = inputs[followed], torch.cat([inputs[followed], inputs[rest]])
        torch.testing.assert_close(sums.hessian, every.T @ every, atol=0.01, rtol=1e-4)
        cross = (targets[followed] - own @ weight.T).T @ own * 2**0.5
        torch.testing.assert_close(sums.cross, cross, atol=0.05, rtol=1e-4)


def test_the_blocked_factor_is_choleskys(workers):
    inputs, order = correlated(500, 300), torch.randperm(300)
    hessian = inputs.T @ inputs
    factor, wanted = factorize(hessian, order, 0.1, workers), damped(hessian, 0.1)[order][:, order]
    torch.testing.assert_close(factor.lower, torch.linalg.cholesky(wanted), atol=1e-2, rtol=1e-3)
    rows = torch.randn(5, 300)
    torch.testing.assert_close(factor.unwhiten(factor.whiten(rows @ wanted)), rows, atol=1e-3, rtol=1e-3)
    assert factorize(torch.ones(4, 4) * 3 - 2 * torch.eye(4), torch.arange(4), 0.1, workers) is None


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_quantizing_reports_its_true_loss_and_stores_what_it_computed(workers, fmt):
    inputs, weights = correlated(900, 384), torch.randn(20, 384)
    hessian, channels, group = inputs.T @ inputs, torch.rand(384) + 0.5, fmt.group(384)
    factor = factorize(hessian, act_order(hessian.diagonal(), group), 0.1, workers)
    found = Schedule(factor, group, channels).quantize(weights, None, fmt, True, 0)
    error = found.values - weights
    assert found.loss == pytest.approx(float((error @ damped(hessian, 0.1) * error).sum()), rel=1e-2)
    stored = torch.from_numpy(fmt.pack(found.codes, found.scales).floats())
    torch.testing.assert_close(stored / channels, found.values, atol=1e-5, rtol=1e-5)


def test_correction_moves_the_weights_to_the_least_squares_fit(workers):
    inputs, weights, wanted = torch.randn(4000, 64), torch.randn(16, 64), torch.randn(16, 64)
    hessian = inputs.T @ inputs
    schedule = Schedule(factorize(hessian, torch.randperm(64), 1e-4, workers), 64)
    assert (
        schedule.quantize(weights, (wanted - weights) @ hessian, FALLBACK, False, 0).values - wanted
    ).abs().max() < 0.05


@pytest.mark.parametrize(("width", "candidates", "fed"), [*itertools.product((1, 6, 128), (1, 5, 16), (False, True))])
def test_the_compiled_step_equals_the_kernels_reference(width, candidates, fed):
    from qpipe.kernels.solver_checks import random_group, share_differing
    from qpipe.kernels.solver_step import solver_step_reference

    torch.manual_seed(0)
    group = random_group(131, width, candidates, fed, torch.device("cpu"))
    assert share_differing(searching.step(*group), solver_step_reference(*group)) < 0.01


def solved(workers, fit, held):
    weights = torch.randn(48, 128)
    seen = Statistics(Hessians(fit.T @ fit, None), Hessians(held.T @ held, None), len(fit) + len(held))
    return layers.solve([Matrix(IntegerFormat(4, True, 32), 48, weights.__getitem__)], seen, None, ALL, workers).facts[
        0
    ]


def test_error_compensation_is_kept_only_where_it_wins_on_held_out_tokens(workers):
    inputs = correlated(2000, 128)
    assert solved(workers, inputs[:1750], inputs[1750:])["damping"] in layers.DAMPINGS
    misled = solved(workers, inputs, torch.randn(250, 128))
    assert misled["damping"] is None and misled["met"] == ["plainer_won"]


def test_the_damping_follows_how_far_the_held_out_tokens_differ(workers):
    inputs = correlated(4000, 128)
    fit, held = inputs[:2000], inputs[2000:]
    assert solved(workers, fit, held)["damping"] < solved(workers, fit, held + 3 * torch.randn_like(held))["damping"]


def test_held_out_samples_come_from_all_over_the_text():
    assert sorted(spread(32)[:4]) == [0, 8, 16, 24]
    assert sorted(spread(7)) == list(range(7))


def test_a_budget_is_spent_as_well_as_any_choice_could(tiny):
    info, candidates = plan_of(tiny).info, (IntegerFormat(4, True), IntegerFormat(4, True, 32), FALLBACK)
    sets = fused_sets(info)[:5]
    modules = [module for fused in sets for module in fused]

    def size(chosen):
        return sum(chosen[module.name].nbytes(module.shape) for module in modules)

    every = [
        {module.name: fmt for fused, fmt in zip(sets, formats, strict=True) for module in fused}
        for formats in itertools.product(candidates, repeat=len(sets))
    ]
    sizes = [size(chosen) for chosen in every]

    @given(st.integers(0, 2**32), st.integers(min(sizes), max(sizes) - 1))
    def check(seed, limit):
        random = np.random.default_rng(seed)
        losses = {module.name: dict(zip(candidates, random.random(3), strict=True)) for module in modules}

        def loss(chosen):
            return sum(losses[name][fmt] for name, fmt in chosen.items())

        found = spend(info, Budget(limit, dict.fromkeys(losses, candidates)), losses)
        assert found in every and size(found) <= limit
        assert loss(found) == pytest.approx(
            min(loss(one) for one, own in zip(every, sizes, strict=True) if own <= limit)
        )

    check()
