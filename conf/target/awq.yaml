# A checkpoint in AWQ's GEMM format, for vLLM, transformers and qpipe.from_quantized.
format: awq
device: gpu  # gpu or cpu; the files are the same
