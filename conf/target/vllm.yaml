# compressed-tensors, in a form that suits vLLM's kernels on the device. Verify runs it in vLLM.
format: vllm
device: h100  # a GPU's name, its architecture as in sm_89, or cpu
tp: 1
symmetric_int8: true
