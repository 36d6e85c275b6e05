"""llm-compressor at int4 symmetric, group 64, or with one of its preset schemes. It runs in the peer's environment.

run_llm_compressor.py gptq|gptq-mse|awq-gptq|PRESET MODEL SAMPLES.json OUTPUT

A preset of 4 bits gets GPTQ, and one of FP8 no data.
"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from llmcompressor.pipelines.cache import IntermediatesCache
from transformers import AutoModelForCausalLM

if __name__ == "__main__":
    recipe, source, samples, output = sys.argv[1:]
    if not torch.cuda.is_available():  # its AWQ pins memory for uploads, which fails without a GPU
        IntermediatesCache.pin_memory = lambda *_: None
    tokens = json.loads(Path(samples).read_text("utf-8"))
    # Without BF16 instructions, BF16 products take ten times as long as float32 ones.
    dtype = torch.bfloat16 if torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported() else torch.float32
    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 64}
    weights |= {"observer": "mse"} if recipe != "gptq" else {}
    gptq = GPTQModifier(ignore=["lm_head"], config_groups={"int4": {"targets": ["Linear"], "weights": weights}})
    if recipe.startswith("FP8"):
        oneshot(
            model=model.bfloat16(), recipe=QuantizationModifier(targets="Linear", scheme=recipe, ignore=["lm_head"])
        )
    else:
        gptq = GPTQModifier(targets="Linear", scheme=recipe, ignore=["lm_head"]) if recipe.isupper() else gptq
        oneshot(
            model=model,
            dataset=Dataset.from_dict({"input_ids": tokens, "attention_mask": [[1] * len(row) for row in tokens]}),
            recipe=[AWQModifier(), gptq] if recipe == "awq-gptq" else gptq,
            max_seq_length=len(tokens[0]),
            num_calibration_samples=len(tokens),
        )
    for name, own in model.named_parameters():
        own.data = own.data.bfloat16() if own.dtype == torch.float32 and "global_scale" not in name else own.data
    model.save_pretrained(output, save_compressed=True)
