# As fp8_dynamic, for Hopper and later, with a scale for each 128 x 128 weights as DeepSeek-V3 has.
defaults: [fp8_dynamic, _self_]
group_size: 128
