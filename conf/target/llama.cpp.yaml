# GGUF, for llama.cpp's programs. Verify runs it in llama.cpp.
defaults: [gguf, _self_]
