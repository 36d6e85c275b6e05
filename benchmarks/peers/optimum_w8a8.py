"""W8A8 with SmoothQuant in optimum-intel, whose command line takes no text file. It runs in the peer's environment.

optimum_w8a8.py MODEL WINDOWS.json OUTPUT
"""

import json
import sys
from pathlib import Path

from openvino import save_model
from openvino_tokenizers import convert_tokenizer
from optimum.intel import OVModelForCausalLM, OVQuantizationConfig
from transformers import AutoTokenizer

if __name__ == "__main__":
    source, windows, output = sys.argv[1:]
    texts = json.loads(Path(windows).read_text("utf-8"))
    config = OVQuantizationConfig(
        bits=8, smooth_quant_alpha=0.95, dataset=texts, num_samples=len(texts), tokenizer=source
    )
    OVModelForCausalLM.from_pretrained(source, export=True, compile=False, quantization_config=config).save_pretrained(
        output
    )
    graphs = convert_tokenizer(AutoTokenizer.from_pretrained(source), with_detokenizer=True)
    for graph, name in zip(graphs, ("tokenizer", "detokenizer"), strict=True):
        save_model(graph, Path(output) / f"openvino_{name}.xml")
