"""Layers that the source has in the build's own format keep their bytes."""

import numpy as np

from qpipe.checkpoint.tensors import view_tensor
from qpipe.formats import Format, Fp4Format, Quantized
from qpipe.model.info import Linear
from qpipe.model.source import SourceModel
from qpipe.model.tensors import as_slice

_NAN = 255  # in E8M0


def as_stored(model: SourceModel, linear: Linear, fmt: Format) -> Quantized | None:
    """For MXFP4, unless an adapter changes the layer."""
    view, info = model.tensor_map.used[linear.weight], model.tensor_map.info(linear.weight)
    if fmt != Fp4Format("mxfp4") or info.dtype != "FP4" or linear.weight in model.tensor_map.updates:
        return None
    assert info.encoding
    parts, is_plain = (
        info.encoding.parts,
        info.encoding.block == (1, 32) and view.transposed == info.encoding.transposed,
    )
    if not (is_plain and set(parts) == {"codes", "scales"} and parts["scales"].dtype in ("U8", "F8_E8M0")):
        return None
    stored = (view_tensor(model.folder, parts[key])[... if view.expert is None else view.expert] for key in parts)
    codes, scales = (np.array(own[as_slice(view.rows)]).view(np.uint8) for own in stored)
    return None if (scales == _NAN).any() else Quantized(fmt, codes, scales, None)
