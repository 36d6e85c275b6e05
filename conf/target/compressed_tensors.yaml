# A compressed-tensors checkpoint, for vLLM, transformers and qpipe.from_quantized.
format: compressed_tensors
device: gpu  # gpu or cpu; the files are the same
symmetric_int8: true  # as vLLM's fast kernels need
