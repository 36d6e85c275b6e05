# GGUF, for LM Studio. Verify runs it in llama.cpp.
defaults: [gguf, _self_]
