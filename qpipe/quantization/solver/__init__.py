"""The calibrated solver behind `quant.method=corrected`, `gptq` and `awq`. docs/solver.md describes it."""
