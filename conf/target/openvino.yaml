# OpenVINO IR with its tokenizer and detokenizer, for OpenVINO GenAI.
format: openvino
device: cpu  # cpu, gpu or npu
