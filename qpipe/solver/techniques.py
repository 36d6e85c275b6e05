"""The solver's techniques. A method is a choice of them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Techniques:
    feedback: bool  # error compensation in act-order (GPTQ, Frantar 2022)
    correction: float  # asymmetric calibration (GPTAQ, Li 2025; Qronos, Zhang 2025), on this share of the samples
    search: bool  # scale search: each group tries several
    balance: bool  # activation-aware scaling (AWQ, Lin 2023), folded into the producer
    weighting: bool  # tokens with huge activations count for less
    guidance: bool = False  # rows make up for each other, by the whole model's KL (YAQA, Tseng 2025)
    trials: bool = True  # several dampings are tried, and the held-out tokens then join the rest
