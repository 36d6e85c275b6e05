# Baichuan 1 and 2: Llama with one projection, in remote code. No key says that the 13B models have ALiBi, nor that
# Baichuan 2 scales its head's rows to length 1, so the sizes do.
defaults: [llama, _self_]
model_types: [baichuan]
transformers_type: null
config: {vocab_size: 64000, max_position_embeddings: null, model_max_length: 4096}
inert: [z_loss_weight, max_sequence_length]
spec:
  max_positions: =max_position_embeddings or model_max_length
  positions: >-
    ='alibi' if num_hidden_layers == 40 or (hidden_size != 4096 and not max_position_embeddings) else 'rotary'
  normed_head: =vocab_size == 125696
names:
  modules: {qkv: self_attn.W_pack, query: null, key: null, value: null}
  buffers: ["*.rotary_emb.inv_freq", model.future_mask]
