# Mixtral: Mistral with a mixture of experts for its MLP.
defaults: [mistral, _self_]
model_types: [mixtral]
transformers_type: mixtral
config: {rms_norm_eps: 1.0e-5, rope_theta: 1.0e+6, sliding_window: null, num_local_experts: 8, num_experts_per_tok: 2}
aliases: {num_experts: num_local_experts}
inert: [router_aux_loss_coef, router_jitter_noise]
spec:
  layer_types: null
  num_experts: =num_local_experts
  experts_per_token: =num_experts_per_tok
  expert_size: =intermediate_size
names:
  modules:
    router: block_sparse_moe.gate
    expert_gate: block_sparse_moe.experts.{e}.w1
    expert_up: block_sparse_moe.experts.{e}.w3
    expert_down: block_sparse_moe.experts.{e}.w2
  renames: {mlp: block_sparse_moe}
  stacked:
    block_sparse_moe.experts.gate_up_proj: [expert_gate, expert_up]
    block_sparse_moe.experts.down_proj: [expert_down]
