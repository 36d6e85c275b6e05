# The language model of Phi-3-vision and Phi-3.5-vision.
defaults: [phi3, _self_]
model_types: [phi3_v]
inert: [attention_bias, embd_layer, img_processor]
names:
  vision: [model.vision_embed_tokens.*]
