"""How much each column's rounding error counts, where no Hessian is measured."""

import numpy as np

from qpipe.arch.model import FloatModel
from qpipe.arch.spec import Module
from qpipe.checkpoint.tensors import Array

_DAMPING = 0.1  # of the median input: one that the text never excites still counts


def damped(mean_squares: Array) -> Array:
    live = mean_squares[(mean_squares > 0) & np.isfinite(mean_squares)].astype(np.float64)
    if not len(live):
        return np.ones_like(mean_squares)
    return np.nan_to_num((mean_squares + _DAMPING * np.median(live)) / live.max(), nan=0, posinf=1)


def without_data(model: FloatModel, module: Module) -> Array | None:
    """The head's inputs are about as large as the final norm's gains and biases, of which a few can be huge."""
    if module != model.spec.head:
        return None
    return damped(
        np.sum([model.floats(name).astype(np.float64) ** 2 for name in model.spec.final_norm.tensors], axis=0)
    )
