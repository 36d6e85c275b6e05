# Gemma 3: norms on the query and the key in place of the cap, and other rope settings in the blocks with a window.
defaults: [gemma2, _self_]
model_types: [gemma3_text]
transformers_type: gemma3_text
config:
  vocab_size: 262208
  max_position_embeddings: 131072
  final_logit_softcapping: null
  sliding_window_pattern: 6
  rope_theta: 1.0e+6
  rope_local_base_freq: 10000.0
spec:
  attention_cap: null
  sliding: =(i + 1) % sliding_window_pattern != 0
  rope: =rope_parameters.sliding_attention if sliding else rope_scaling or rope_parameters.full_attention
  rope_theta: =rope_local_base_freq if sliding else rope_theta
names:
  modules: {query_norm: self_attn.q_norm, key_norm: self_attn.k_norm}
