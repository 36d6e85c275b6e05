# A checkpoint for TensorRT-LLM. vLLM loads the unified FP8 one too.
format: tensorrt_llm
device: h100     # a GPU's name, or its architecture as in sm_89
layout: unified  # classic: rank files for the trtllm-build of releases before 1.3
tp: 1
pp: 1
