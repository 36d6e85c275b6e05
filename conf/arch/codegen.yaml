# CodeGen: GPT-J with one projection, in four groups of query, value and key.
defaults: [gptj, _self_]
model_types: [codegen]
transformers_type: codegen
spec: {qkv_groups: 4, qkv_order: qvk}
names:
  modules: {qkv: attn.qkv_proj, query: null, key: null, value: null}
