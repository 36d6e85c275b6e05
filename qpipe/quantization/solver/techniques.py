"""The solver's techniques. A method is a choice of them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Techniques:
    feedback: bool  # later columns make up for the rounding of earlier ones
    correction: float  # the share of each window on which layers aim at the float model's outputs
    search: bool  # each group tries several scales
    balance: bool  # channel scales, folded into the producer
    weighting: bool  # tokens with huge activations count for less
