# The fastest on Blackwell GPUs: 4-bit float weights and inputs.
defaults: [nvfp4a16, _self_]
dynamic: true
