# The language model of LLaVA, of any family that has a mapping.
model_types: [llava, llava_next]
wraps:
  config: text_config
  default_type: llama
  renames: {language_model.model: model, model.language_model: model, language_model.lm_head: lm_head}
  vision: ["*vision_tower.*", "*multi_modal_projector.*", "*image_newline"]
