# A 720 MB chat model of the Llama family.
id: HuggingFaceTB/SmolLM2-360M-Instruct
