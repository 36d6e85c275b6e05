# MOSS is CodeGen, in remote code.
defaults: [codegen, _self_]
model_types: [moss]
config: {vocab_size: 107008, wbits: 32}
inert: [n_ctx, summary_*, scale_attn_weights, groupsize]
unsupported:
  weights that are quantized already: =wbits in (4, 8)
