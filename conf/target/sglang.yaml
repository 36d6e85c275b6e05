# compressed-tensors, for SGLang. Verify runs it in transformers, and not in SGLang.
defaults: [compressed_tensors, _self_]
