# A GPTQ checkpoint, for vLLM, GPTQModel, transformers and qpipe.from_quantized.
format: gptq
device: gpu  # gpu or cpu; the files are the same
symmetric_int8: true  # as vLLM's fast kernels need
