# GPT-J: attention and MLP side by side behind one norm, and rotary positions on neighbouring pairs of some channels.
defaults: [gpt2, _self_]
model_types: [gptj]
transformers_type: gptj
config: {vocab_size: 50400, n_embd: 4096, n_layer: 28, n_head: 16, n_positions: 2048, rotary_dim: 64, tie_word_embeddings: false}
inert: [n_ctx, summary_*, rotary, scale_attn_weights]
spec:
  transposed: false
  parallel: true
  qkv_bias: false
  attention_out_bias: false
  head_bias: true
  attention_scale: null
  positions: rotary
  rotary_dim: =rotary_dim
  rotary_pairs: true
names:
  modules:
    positions: null
    qkv: null
    mlp_norm: null
    query: attn.q_proj
    key: attn.k_proj
    value: attn.v_proj
    attention_out: attn.out_proj
    up: mlp.fc_in
    down: mlp.fc_out
