"""One command from a Hugging Face language model to a quantized build that is proven to run.

`run` makes a build and `from_quantized` loads one. Names are imported on first use, so `import qpipe` is quick.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from qpipe.api import NotVerified, Result, run
    from qpipe.errors import QpipeError, Refusal
    from qpipe.runtime.layers import PackedLinear
    from qpipe.runtime.loading import from_quantized

__version__ = "0.1.0"
__all__ = ["NotVerified", "PackedLinear", "QpipeError", "Refusal", "Result", "from_quantized", "run"]

_MODULES = {
    **dict.fromkeys(("NotVerified", "Result", "run"), "api"),
    **dict.fromkeys(("QpipeError", "Refusal"), "errors"),
    "PackedLinear": "runtime.layers",
    "from_quantized": "runtime.loading",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'qpipe' has no attribute {name!r}")
        importlib.import_module("qpipe.support.environment").turn_off_telemetry()
        return getattr(importlib.import_module(f"qpipe.{_MODULES[name]}"), name)
