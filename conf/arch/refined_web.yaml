# Falcon as it was first released, in remote code. `n_head_kv` marks 40B's design, whatever the type's name.
defaults: [falcon, _self_]
model_types: [RefinedWeb, RefinedWebModel]
transformers_type: null
config: {multi_query: false, parallel_attn: false, n_head_kv: null}
usual: {multi_query: true, parallel_attn: true}
aliases: {n_layer: num_hidden_layers, n_head: num_attention_heads}
unsupported:
  the new design without parallel branches: =n_head_kv and not parallel_attn
spec:
  num_kv_heads: =n_head_kv or (1 if multi_query else null)
  qkv_groups: =n_head_kv or (1 if multi_query else num_attention_heads)
names:
  modules:
    attention_norm: ='ln_attn' if n_head_kv else 'input_layernorm'
    mlp_norm: ='ln_mlp' if n_head_kv else null if parallel_attn else 'post_attention_layernorm'
