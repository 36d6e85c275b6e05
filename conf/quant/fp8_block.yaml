# E4M3 with a scale for each 128 x 128 weights and each 128 values of a token, as DeepSeek-V3 has. It needs no data.
defaults: [fp8_dynamic, _self_]
group_size: 128
