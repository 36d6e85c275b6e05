# The words that you would give to `qpipe`.
overrides:
  - model=smollm2_135m
  - quant=int4_sym
  - target=openvino
