"""The fidelity gate where a router's near tie, at the first token of a recurrent model, moves all the later ones."""

from unittest.mock import patch

import pytest
import torch
import transformers
from gguf import GGUFReader

from qpipe.evaluate.reference import Streamed
from qpipe.targets.gguf.noise import Rounding
from qpipe.targets.gguf.runner import LlamaRunner
from tests.gguf_builds import file_of, gguf, to_bfloat16
from tests.models import BOS, edit_tensors
from tests.running import failed_checks
from tests.test_gguf_surveyed import source_of

pytestmark = pytest.mark.filterwarnings("ignore")
ROUTER = "model.layers.0.mlp.gate"


@torch.no_grad()
def build_with_tie(folder, margin):
    """At BOS, the first router's third choice is ahead of its second by the margin."""
    edit_tensors(source := source_of("qwen3_5_moe_text", folder), to_bfloat16)
    model, seen = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), []
    (router := model.get_submodule(ROUTER)).register_forward_pre_hook(lambda _, given: seen.append(given[0].ravel()))
    model(torch.tensor([[BOS]]), use_cache=False)
    scores, order = (router.weight @ seen[0]).sort(descending=True)
    router.weight[order[2]] += (scores[1] - scores[2] + margin) * seen[0] / seen[0].square().sum()
    edit_tensors(source, lambda tensors: tensors.update({f"{ROUTER}.weight": router.weight.clone()}))
    return gguf(source, "quant=none", "verify.samples=1")


def logits_check(build):
    return next(check for check in build.verify()["fidelity"]["checks"] if check["name"] == "logits")


def test_a_right_run_passes_on_either_side_of_a_tie(tmp_path):
    """Which side llama.cpp takes depends on the CPU. Two more runs, with opposite errors, take one each."""
    checks = []
    for margin in (1e-5, -1e-5):
        build = build_with_tie(tmp_path / str(margin), margin)
        checks.append(logits_check(build))
        for draw in (99, 100):
            hooks = Rounding({own.name: "BF16" for own in build.plan.info.linears} | {ROUTER: "F32"}, draw).hooks
            run = Streamed(build.model.source, hooks=hooks).run
            with patch.object(LlamaRunner, "logits", lambda *own, run=run: run(own[-1][None], "").logits(0)):
                checks.append(logits_check(build))
    assert all(own["passed"] for own in checks) and any("near ties" in own["detail"] for own in checks)


def test_no_tie_explains_a_fault(tmp_path):
    build = build_with_tie(tmp_path, 1e-5)
    norm = next(own for own in GGUFReader(file_of(build), "r+").tensors if own.name == "blk.0.attn_norm.weight")
    norm.data[:32] *= 1.3
    assert "to the dequantized model" in failed_checks(build.verify())["logits"]


def test_ties_do_not_count_against_a_float_builds_quality(tmp_path):
    verdict = gguf(source_of("lfm2_moe", tmp_path), "quant=none").verify()
    assert verdict["passed"] and verdict["kl"] < 1e-6
