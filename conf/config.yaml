# qpipe model=smollm2_135m quant=int4_sym target=openvino
# Every key and its default: `qpipe --help`, or docs/settings.md.
defaults:
  - model: null
  - arch: auto
  - calib: default
  - quant: int4_sym
  - target: openvino
  - _self_
