# Qwen3 with a mixture of experts in all blocks or some.
defaults: [qwen3, _self_]
model_types: [qwen3_moe]
transformers_type: qwen3_moe
config:
  hidden_size: 2048
  intermediate_size: 6144
  num_hidden_layers: 24
  num_key_value_heads: 4
  head_dim: null
  num_experts: 128
  num_experts_per_tok: 8
  moe_intermediate_size: 768
  norm_topk_prob: false
  decoder_sparse_step: 1
  mlp_only_layers: []
usual: {norm_topk_prob: true}
aliases: {num_local_experts: num_experts}
inert: [router_aux_loss_coef, max_window_layers]
spec:
  sliding: true
  layer_types: null
  num_experts: =num_experts
  experts_per_token: =num_experts_per_tok
  expert_size: =moe_intermediate_size
  normed_routing: =norm_topk_prob
  has_experts: =i not in mlp_only_layers and (i + 1) % decoder_sparse_step == 0
names:
  modules:
    router: mlp.gate
    expert_gate: mlp.experts.{e}.gate_proj
    expert_up: mlp.experts.{e}.up_proj
    expert_down: mlp.experts.{e}.down_proj
  stacked:
    mlp.experts.gate_up_proj: [expert_gate, expert_up]
    mlp.experts.down_proj: [expert_down]
