"""Distances between two sets of logits, each [length, vocab]."""

import math

import numpy as np
import torch

from qpipe.checkpoint.tensors import Array
from qpipe.evaluate.intervals import half_width
from qpipe.support.files import Json

SURE = 0.5  # the source gives one token this probability, or more
_FEWEST_SURE, _FEWEST_RUNS, _MOST_RUNS = 100, 8, 32  # within these, a run is a sample
_ROWS = 64  # positions at a time: a large vocabulary makes whole samples large


def log_probabilities(logits: Array) -> Array:
    return torch.tensor(logits).log_softmax(-1).numpy()


def deviation(expected: Array, actual: Array, has_routers: bool = False) -> float:
    """The logits' RMS difference over their spread, at the worst position or with routers the median one.

    NaN if any is not finite. A logit that the model itself sets to the lowest float is left out.
    """
    with np.errstate(all="ignore"):
        live = ~((expected < -1e30) & (actual < -1e30)).all(0)
        expected, actual = (expected, actual) if live.all() else (expected[:, live], actual[:, live])
        by_position = np.std(actual - expected, axis=-1) / np.maximum(np.std(expected, axis=-1), 1e-6)
        return float(np.median(by_position) if has_routers and np.isfinite(by_position).all() else np.max(by_position))


def divergence(expected: Array, actual: Array, has_routers: bool = False) -> float:
    """The mean KL. Routers' near ties fall either way and upset single tokens, so there it is the median."""
    p, q = log_probabilities(expected), log_probabilities(actual)
    by_position = (np.exp(p) * (p - q)).sum(1, dtype=np.float64)
    return float(np.maximum(np.median(by_position) if has_routers else by_position.mean(), 0))


def usual_upset(expected: Array, noisy: Array) -> float:
    """How far the noise moves the log probability of a position's likeliest token, on average."""
    moved = np.abs(log_probabilities(expected) - log_probabilities(noisy))
    return float(moved[np.arange(len(moved)), expected.argmax(-1)].mean())


def rounded(value: float) -> float | None:
    """None stands for a value that is not finite, which JSON cannot hold."""
    return float(f"{value:.6g}") if math.isfinite(value) else None


def _joined(parts: list[Array]) -> Array:
    return np.concatenate([np.zeros(0), *parts])


def _mean(values: Array) -> float:
    """NaN, which passes no limit, if nothing was scored."""
    return float(values.mean()) if len(values) else math.nan


class Scores:
    """Figures over every position of every sample added."""

    def __init__(self) -> None:
        self._kl, self._agrees, self._is_sure = list[Array](), list[Array](), list[Array]()
        self._losses, self._source_losses, self._samples = list[Array](), list[Array](), 0

    def add(self, tokens: Array, source: Array, build: Array) -> None:
        self._samples += 1
        for start in range(0, len(tokens), _ROWS):
            p, q = (log_probabilities(logits[start : start + _ROWS]) for logits in (source, build))
            following = tokens[start + 1 : start + 1 + _ROWS]
            rows, chosen = np.arange(len(p)), p.argmax(1)
            self._agrees.append(chosen == q.argmax(1))
            self._is_sure.append(p[rows, chosen] > math.log(SURE))
            self._losses.append(-q[rows[: len(following)], following])
            self._source_losses.append(-p[rows[: len(following)], following])
            wanted, found = torch.from_numpy(p), torch.from_numpy(q)
            self._kl.append(found.sub_(wanted).mul_(wanted.exp_()).sum(1).neg().numpy())

    @property
    def by_position(self) -> Array:
        return _joined(self._kl)

    @property
    def kl(self) -> float:
        return float(np.maximum(_mean(self.by_position), 0))

    @property
    def are_finite(self) -> bool:
        return math.isfinite(self.kl) and bool(np.isfinite(_joined(self._losses + self._source_losses)).all())

    def summary(self) -> dict[str, float | None]:
        with np.errstate(all="ignore"):
            build, source = (np.exp(_mean(_joined(own))) for own in (self._losses, self._source_losses))
        values = {"kl": self.kl, "top1": _mean(_joined(self._agrees)), "perplexity": build, "source_perplexity": source}
        return {name: rounded(value) for name, value in values.items()}

    def spread(self) -> Json:
        """The KL's interval and its tail, and the agreement where the source is sure."""
        if not self.are_finite:
            return {"kl_interval": None, "kl_runs": [], "kl_p99": None, "top1_sure": None}
        kl, is_sure = self.by_position, _joined(self._is_sure) > 0
        count = min(max(self._samples, _FEWEST_RUNS), _MOST_RUNS, len(kl))
        runs = [float(own.mean()) for own in np.array_split(kl, count)]
        return {
            "kl_interval": [rounded(max(self.kl + side * half_width(runs), 0)) for side in (-1, 1)],
            "kl_runs": list(map(rounded, runs)),
            "kl_p99": rounded(max(float(np.quantile(kl, 0.99)), 0)),
            "top1_sure": rounded(_mean(_joined(self._agrees)[is_sure])) if is_sure.sum() >= _FEWEST_SURE else None,
        }
