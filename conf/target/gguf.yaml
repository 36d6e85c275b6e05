# A GGUF file for llama.cpp and the programs built on it.
format: gguf
device: cpu       # cpu or gpu
split_size: null  # such as 4GB
