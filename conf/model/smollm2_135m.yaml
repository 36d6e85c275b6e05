# A 270 MB chat model of the Llama family: the quickest real build.
id: HuggingFaceTB/SmolLM2-135M-Instruct
