"""`qpipe.run`."""

import subprocess
import sys
from pathlib import Path

import hydra
import pytest
from hydra.core.config_store import ConfigStore

import qpipe
from tests.packed_builds import loaded, logits
from tests.running import RTN, SMALL, computed, report_of


def test_builds_share_the_quantize_stage_and_a_failed_verdict_raises(tiny, capfd):
    first = qpipe.run(RTN, {"quant.group_size": 32}, model=tiny, until="quantize")
    assert first.passed is None and first.report["stages"]["quantize"]["cached"] is False
    settings = {"model": tiny, "target": "compressed_tensors", "quant.group_size": 32, "output": Path("out")}
    result = qpipe.run(RTN, *SMALL, settings, verify={"max_kl": 5})
    assert result.passed and result.report == report_of("out") and computed("out") == ["export", "verify", "benchmark"]
    assert "compressed-tensors" in result.report["verify"]["runtime"] and "lm_head" not in result.report["layers"]
    assert result.report["benchmark"]["modes"]["qpipe's torch runtime"]["tokens_per_second"] > 0
    assert logits(loaded(result.output)).shape == logits(loaded(result.model)).shape == (40, 272)
    with pytest.raises(qpipe.NotVerified, match="quality gate") as caught:
        qpipe.run(RTN, *SMALL, settings, verify={"max_kl": 0})
    assert caught.value.result.passed is False and capfd.readouterr().out == ""


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"quant": {"group_sise": 3}}, "did you mean quant.group_size"),
        ({"quant": 4}, "not a name"),
        ({"threads": "x"}, "whole"),
    ],
)
def test_mistakes_are_refusals(tiny, settings, expected):
    with pytest.raises(qpipe.Refusal, match=expected):
        qpipe.run(model=tiny, **settings)


def test_a_list_of_words_is_a_type_error():
    with pytest.raises(TypeError, match="unpack a list"):
        qpipe.run(["quant=int8"])


def test_it_runs_inside_a_hydra_application(tiny):
    ConfigStore.instance().store(name="theirs", group="model", node={"size": 3})
    with hydra.initialize(config_path=None, version_base="1.3"):
        assert qpipe.run(model=tiny, until="plan").report is None
        assert hydra.compose(overrides=["+model=theirs"]).model.size == 3


def test_importing_qpipe_imports_nothing_else():
    code = "import sys, qpipe; assert not {'numpy', 'hydra'} & set(sys.modules); qpipe.run"
    code += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
