"""AutoRound at int4 symmetric, group 64, with its default 200 iterations. It runs in the peer's environment.

run_auto_round.py MODEL SAMPLES.json OUTPUT
"""

import json
import sys
from pathlib import Path

import torch
from auto_round import AutoRound

if __name__ == "__main__":
    source, samples, output = sys.argv[1:]
    tokens = torch.tensor(json.loads(Path(samples).read_text("utf-8")))
    tuner = AutoRound(
        source,
        scheme="W4A16",
        group_size=64,
        sym=True,
        dataset=list(tokens[:, None]),
        nsamples=len(tokens),
        seqlen=tokens.shape[1],
        device_map=0 if torch.cuda.is_available() else "cpu",
    )
    tuner.quantize_and_save(output, format="auto_round")
