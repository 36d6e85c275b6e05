# NVFP4 weights and inputs, for the 4-bit products of Blackwell GPUs.
defaults: [nvfp4a16, _self_]
dynamic: true
