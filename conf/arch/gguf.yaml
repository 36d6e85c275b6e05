# A GGUF file of any architecture that qpipe also writes. Its tensors are read as they lie, in llama.cpp's order of rows.
# The keys are the architecture's own metadata with _ for each dot; `tensors` lists those outside the blocks and in the first.
model_types: [gguf]
transformers_type: null

config:
  architecture: llama
  tensors: [attn_q.weight, ffn_norm.weight, ffn_gate.weight, output.weight]
  vocab_size: 32000
  embedding_length: 4096
  feed_forward_length: 11008
  block_count: 32
  context_length: 2048
  attention_head_count: 32
  attention_head_count_kv: null
  attention_key_length: null
  attention_value_length: null
  attention_layer_norm_epsilon: null
  attention_layer_norm_rms_epsilon: 1.0e-5
  attention_sliding_window: null
  attention_sliding_window_pattern: null
  attn_logit_softcapping: 50.0
  final_logit_softcapping: null
  use_parallel_residual: false
  rope: null
  rope_dimension_count: null
  rope_freq_base: 10000.0
  rope_freq_base_swa: null
  expert_count: 0
  expert_used_count: 0
  expert_feed_forward_length: null
inert: [tensor_data_layout, "*_tensor_data_layout"]
unsupported:
  another architecture: >-
    =architecture not in ('llama', 'baichuan', 'qwen2', 'qwen3', 'qwen3moe', 'phi3', 'gemma', 'gemma2', 'gemma3',
    'starcoder2', 'starcoder', 'gpt2', 'gptneox', 'bloom', 'falcon')
  keys and values of different sizes: =attention_key_length != attention_value_length

spec:
  vocab_size: =vocab_size
  hidden_size: =embedding_length
  intermediate_size: =feed_forward_length
  num_layers: =block_count
  num_heads: =attention_head_count
  num_kv_heads: =attention_head_count_kv
  head_dim: =attention_key_length
  max_positions: =context_length
  activation: ='gelu_tanh' if 'attn_norm.bias' in tensors or architecture in ('gemma', 'gemma2', 'gemma3') else 'silu'
  tied: ='output.weight' not in tensors
  norm: ='layer' if 'attn_norm.bias' in tensors else 'rms'
  norm_eps: =attention_layer_norm_epsilon or attention_layer_norm_rms_epsilon
  parallel: =architecture == 'falcon' or use_parallel_residual
  qkv_bias: ='attn_q.bias' in tensors or 'attn_qkv.bias' in tensors
  attention_out_bias: ='attn_output.bias' in tensors
  mlp_bias: ='ffn_down.bias' in tensors
  positions: >-
    ='learned' if 'position_embd.weight' in tensors
    else 'alibi' if architecture == 'bloom' or (architecture == 'baichuan' and block_count == 40) else 'rotary'
  rotary_dim: =rope_dimension_count
  rotary_pairs: =architecture in ('llama', 'baichuan')
  embedding_scale: =embedding_length ** 0.5 if architecture in ('gemma', 'gemma2', 'gemma3') else null
  attention_scale: >-
    =(embedding_length // attention_head_count) ** -0.5 if [architecture, block_count] in (['gemma2', 46], ['gemma3', 62])
    else null
  attention_cap: =attn_logit_softcapping if architecture == 'gemma2' else null
  logit_cap: =final_logit_softcapping or (30 if architecture == 'gemma2' else null)
  sliding_window: >-
    =(attention_sliding_window or 4096) if architecture == 'gemma2'
    else (attention_sliding_window or null) if architecture in ('gemma3', 'phi3') else null
  sliding: >-
    =architecture == 'phi3' or (architecture in ('gemma2', 'gemma3')
    and (i + 1) % (attention_sliding_window_pattern or (2 if architecture == 'gemma2' else 6)) != 0)
  rope: =null if architecture == 'gemma3' and attention_sliding_window and sliding else rope
  rope_theta: >-
    =(rope_freq_base_swa or 10000) if architecture == 'gemma3' and attention_sliding_window and sliding
    else rope_freq_base
  num_experts: =expert_count
  experts_per_token: =expert_used_count
  expert_size: =expert_feed_forward_length or feed_forward_length

names:
  block: blk.{i}
  modules:
    embedding: token_embd
    positions: ='position_embd' if 'position_embd.weight' in tensors else null
    embedding_norm: ='token_embd_norm' if architecture == 'bloom' else null
    attention_norm: ='attn_norm_2' if 'attn_norm_2.weight' in tensors else 'attn_norm'
    qkv: ='attn_qkv' if 'attn_qkv.weight' in tensors else null
    query: =null if 'attn_qkv.weight' in tensors else 'attn_q'
    key: =null if 'attn_qkv.weight' in tensors else 'attn_k'
    value: =null if 'attn_qkv.weight' in tensors else 'attn_v'
    query_norm: ='attn_q_norm' if architecture in ('qwen3', 'qwen3moe', 'gemma3') else null
    key_norm: ='attn_k_norm' if architecture in ('qwen3', 'qwen3moe', 'gemma3') else null
    attention_out: attn_output
    attention_post_norm: ='post_attention_norm' if architecture in ('gemma2', 'gemma3') else null
    mlp_norm: ='attn_norm' if 'attn_norm_2.weight' in tensors else null if architecture == 'falcon' else 'ffn_norm'
    gate: ='ffn_gate' if 'ffn_gate.weight' in tensors else null
    up: =null if architecture == 'phi3' else 'ffn_up'
    gate_up: ='ffn_up' if architecture == 'phi3' else null
    down: ffn_down
    mlp_post_norm: ='post_ffw_norm' if architecture in ('gemma2', 'gemma3') else null
    router: ffn_gate_inp
    expert_gate: ffn_gate.{e}
    expert_up: ffn_up.{e}
    expert_down: ffn_down.{e}
    final_norm: output_norm
    head: output
  stacked:
    ffn_gate_exps.weight: [expert_gate]
    ffn_up_exps.weight: [expert_up]
    ffn_down_exps.weight: [expert_down]
