# A GGUF file and its Modelfile, for Ollama.
format: ollama
device: cpu  # cpu or gpu; the files are the same
