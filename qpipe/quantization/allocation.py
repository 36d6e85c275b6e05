"""`quant.ratio`: which layers keep 4 bits. The rule is NNCF's data-free one, so both tools choose the same layers."""

from qpipe.arch.model import FloatModel
from qpipe.quantization.grid import BACKUP, Grid
from qpipe.quantization.rounding import round_to_nearest
from qpipe.support.progress import track


def apply_ratio(model: FloatModel, grids: dict[str, Grid], ratio: float, threads: int) -> dict[str, Grid]:
    """Layers with the largest error at 8 bits gain least from them, and go to 4 bits first."""
    if ratio == 1:
        return grids
    low = [module for module in model.spec.matrices() if module.name in grids and grids[module.name].bits < 8]
    worst_row = {
        module.name: round_to_nearest(model.rows(module.weight), BACKUP, threads).row_errors.max() / module.shape[1]
        for module in track(low, "rank layers")
    }
    total, taken, chosen = sum(module.count for module in low), 0, dict(grids)
    for module in sorted(low, key=lambda module: -worst_row[module.name]):
        taken += module.count
        if taken / total >= ratio:
            chosen[module.name] = BACKUP
    return chosen
