"""Activation-aware channel scales and clipping, with each weight rounded to nearest."""

from qpipe.quantization.solver import method
from qpipe.quantization.solver.techniques import Techniques

LIBRARIES = method.LIBRARIES
_SOLVER = method.Solver("awq", Techniques(feedback=False, correction=0, search=True, balance=True, weighting=True))
check, options, needs, cost, run = _SOLVER.check, _SOLVER.options, _SOLVER.needs, _SOLVER.cost, _SOLVER.run
