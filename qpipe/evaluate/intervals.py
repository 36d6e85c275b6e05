"""95% confidence intervals. Neighbouring tokens are alike, so the unit is a long run of them, and not a token."""

import math
import statistics
from collections.abc import Sequence


def half_width(runs: Sequence[float]) -> float:
    """Of the interval around their mean, by Student's t. Its quantile is within 0.01 from 7 degrees of freedom on."""
    if (freedom := len(runs) - 1) < 1:
        return math.inf
    return (1.96 + 2.4 / freedom + 3 / freedom**2) * statistics.stdev(runs) / math.sqrt(len(runs))


def are_alike(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether two builds' figures for the same runs cannot be told apart."""
    differences = [one - other for one, other in zip(first, second, strict=True)]
    return abs(statistics.fmean(differences)) <= half_width(differences)
