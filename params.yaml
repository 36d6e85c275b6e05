# qpipe's settings. `option` chooses a group's file, and null leaves a setting at its default.
model: smollm2_135m
quant:
  option: int4_sym
  method: null
  group_size: null
  bits_per_weight: null
target:
  option: openvino
  device: null
calib:
  option: null
  source: null
  samples: null
  seq_len: null
verify:
  source: null
  max_kl: null
config_dir: []
format_version: 1
