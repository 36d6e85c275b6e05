"""One of ModelOpt's recipes, as a unified checkpoint: RECIPE MODEL SAMPLES.json OUTPUT"""

import json
import sys
from pathlib import Path
from typing import Any

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from transformers import AutoModelForCausalLM


def main(recipe: str, source: str, samples: str, output: str) -> None:
    def calibrate(model: Any) -> None:
        for sample in json.loads(Path(samples).read_text("utf-8")):
            model(torch.tensor([sample]))

    model = AutoModelForCausalLM.from_pretrained(source)
    export_hf_checkpoint(mtq.quantize(model, getattr(mtq, recipe), calibrate), export_dir=output)


if __name__ == "__main__":
    main(*sys.argv[1:])
