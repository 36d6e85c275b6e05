import gzip
import hashlib
import io
import json
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from tests.hub import TOKEN, files_of
from tests.models import edit_json
from tests.running import RTN, W8A8, computed, qpipe, report_of
from tests.test_adapters import adapted
from tests.test_pickles import pickled


def weights(hub):
    return [name for name in hub.downloads if name.endswith(".safetensors")]


def test_revision_subfolder_and_offline_mode(hub, tiny):
    hub.publish("acme/tiny", {"README.md": b"empty"})
    commit = hub.publish("acme/tiny", files_of(tiny, "bf16/") | {"bf16/consolidated.safetensors": b"x"}, "v2")
    words = ["model=acme/tiny", "model.revision=v2", "model.subfolder=bf16", RTN, "output=out"]
    assert "model.subfolder=bf16" in qpipe(*words[:2], status=2).stderr
    assert "offline mode is on" in qpipe(*words, status=2, env={"HF_HUB_OFFLINE": "1"}).stderr
    assert "after a download of" in qpipe(*words, "until=plan").stdout
    assert "48 does not divide" in qpipe(*words, "quant.group_size=48", status=2).stderr
    assert weights(hub) == []
    qpipe(*words, "until=export")
    assert len(weights(hub)) == 3 and report_of("out")["source"]["revision"] == commit
    hub.commits.clear()
    qpipe(*words, "until=export", env={"HF_HUB_OFFLINE": "1"})
    assert computed("out") == [] and report_of("out")["source"]["revision"] == commit
    qpipe(f"model={tiny}", RTN, "until=export", "output=out")
    assert computed("out") == []


def test_an_adapter_on_a_pickled_base(hub, tmp_path):
    adapter = adapted(tmp_path)[1]
    qpipe(f"model={adapter}", RTN, "until=export", "output=local")
    pickled(tmp_path / "base")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="acme/base")
    hub.publish("acme/base", files_of(tmp_path / "base"))
    hub.publish("acme/adapter", files_of(adapter))
    assert "after a download of" in qpipe("model=acme/adapter", RTN, "until=plan").stdout
    assert not [name for name in hub.downloads if name.endswith((".bin", ".safetensors"))]
    qpipe("model=acme/adapter", RTN, "until=export", "output=out")
    assert report_of("out")["files"] == report_of("local")["files"]
    qpipe("model=acme/adapter", RTN, "until=export", "output=out", env={"HF_HUB_OFFLINE": "1"})
    assert computed("out") == []


def test_a_bad_template_is_refused_before_the_download(hub, tiny):
    hub.publish("acme/tiny", files_of(tiny) | {"chat_template.jinja": b"{% broken"})
    assert "chat template" in qpipe("model=acme/tiny", status=2).stderr
    assert weights(hub) == []


def test_gated_and_unknown_models(hub, tiny):
    hub.publish("acme/tiny", files_of(tiny))
    hub.gated.add("acme/tiny")
    assert "acme/tiny is gated" in qpipe("model=acme/tiny", status=2).stderr
    assert TOKEN not in qpipe("model=acme/tiny", "until=plan", env={"HF_TOKEN": TOKEN}).stdout
    assert "no such revision" in qpipe("model=acme/tiny", "model.revision=v9", status=2).stderr
    assert "no such repository" in qpipe("model=acme/other", status=2).stderr


@pytest.mark.parametrize("name", ["wikitext2", "c4"])
def test_data_sets(hub, tiny, name):
    words = [f"model={tiny}", *W8A8, f"calib={name}", "until=calibrate"]
    assert "to a local file" in qpipe(*words, status=2).stderr
    rows, table = [{"text": f"row {number} of some text"} for number in range(200)], io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows), table)
    hub.publish("datasets/Salesforce/wikitext", {"wikitext-2-raw-v1/train-00000-of-00001.parquet": table.getvalue()})
    lines = "\n".join(map(json.dumps, rows)).encode()
    hub.publish("datasets/allenai/c4", {"en/c4-train.00000-of-01024.json.gz": gzip.compress(lines)})
    assert "512 tokens" in qpipe(*words).stdout.partition("summary")[2]
    assert not Path("outputs").exists()


def test_a_busy_hub_is_waited_for_and_named_templates_are_fetched(hub, tiny):
    hub.publish("acme/tiny", files_of(tiny) | {"additional_chat_templates/rag.jinja": b"Documents"})
    hub.faults = [("/api/", 429), ("/api/", 429), ("GET .*safetensors", 503), ("HEAD .*config.json", 502)]
    qpipe("model=acme/tiny", RTN, "target=gptq", "until=export", "output=out")
    assert hub.faults == [] and Path("out/model/additional_chat_templates/rag.jinja").read_text() == "Documents"


def test_a_data_set_by_its_name_config_and_split(hub, tiny):
    configs = "".join(f"- config_name: {own}\n  data_dir: {own}\n" for own in ("en", "nl"))
    files = {
        f"{config}/{split}-0000{part}-of-00002.jsonl": json.dumps({"text": f"{config} {split} {part} " * 99}).encode()
        for config in ("en", "nl")
        for split in ("train", "test")
        for part in range(2)
    }
    hub.publish("datasets/acme/talk", files | {"README.md": f"---\nconfigs:\n{configs}---\n".encode()})
    words = [f"model={tiny}", *W8A8, "calib.source=acme/talk"]
    assert "['en', 'nl']" in qpipe(*words, status=2).stderr
    assert "calib.split to one of: train, test" in qpipe(*words, "calib.config=nl", "calib.split=dev", status=2).stderr
    assert not [name for name in hub.downloads if name.endswith(".jsonl")]
    shown = qpipe(*words, "calib.config=nl", "until=export", "output=out").stdout
    assert "acme/talk (train)" in shown and "1 of the 2 files of acme/talk" in shown
    wanted = hashlib.sha256(files["nl/train-00000-of-00002.jsonl"]).hexdigest()
    assert [own["sha256"] for own in report_of("out")["calibration"]["files"]] == [wanted]
