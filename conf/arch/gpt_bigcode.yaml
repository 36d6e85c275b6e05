# StarCoder and SantaCoder: GPT-2 with ordinary matrices, and one KV head or one a query.
defaults: [gpt2, _self_]
model_types: [gpt_bigcode]
transformers_type: gpt_bigcode
config: {activation_function: gelu_pytorch_tanh, multi_query: true}
inert:
  [summary_*, "*softmax_in_fp32", inference_runner, max_batch_size, max_sequence_length, pad_key_length,
   pre_allocate_kv_cache, validate_runner_input, num_key_value_heads]
spec:
  transposed: false
  num_kv_heads: =1 if multi_query else n_head
  qkv_groups: =1 if multi_query else n_head
  attention_scale: =null if scale_attn_weights else 1
