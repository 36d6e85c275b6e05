# The language model of the Gemma 3 checkpoints that have a vision part.
defaults: [llava, _self_]
model_types: [gemma3]
wraps: {default_type: gemma3_text}
