import re
from pathlib import Path

import pytest
import yaml

from qpipe.cli.main import main
from qpipe.config import overrides
from qpipe.config.catalog import Catalog
from qpipe.config.schema import Settings
from qpipe.config.typed import leaves
from qpipe.errors import Refusal
from tests import reference
from tests.running import ROOT, settings_of


def message(*words, folders=()):
    with pytest.raises(Refusal) as caught:
        settings_of(*words, folders=folders)
    return str(caught.value)


def user_file(name, text, encoding="utf-8"):
    path = Path("my conf é") / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return ["my conf é"]


def test_shipped_models():
    assert settings_of("model=mistral7b").model.id == "mistralai/Mistral-7B-v0.3"
    assert settings_of("model=llama32_1b").model.id == "meta-llama/Llama-3.2-1B"
    assert settings_of("model=smollm2_135m", "quant=int8").label == "smollm2_135m-int8-openvino"


@pytest.mark.parametrize(
    ("word", "advice"),
    [
        ("quant.group_sise=64", "did you mean quant.group_size?"),
        ("+quant.group_sise=64", "did you mean quant.group_size?"),
        ("group_size=64", "did you mean quant.group_size?"),
        ("quant.awq=true", "did you mean quant.nncf.awq?"),
        ("qunat.ratio=0.5", "did you mean quant.ratio?"),
        ("quant=int4sym", "did you mean quant=int4_sym?"),
        ("quant=int4", "did you mean quant=int4_sym?"),
        ("target=openvno", "did you mean target=openvino?"),
        ("model=mistral7", "did you mean model=mistral7b?"),
        ("until=exprot", "did you mean until=export?"),
        ("quant.bits=-3", "did you mean quant.bits=2?"),
        ("quant.ratio=1.5", "quant.ratio=1"),
        ("quant.ratio=nan", "takes a number"),
        ("quant.group_size=big", "takes a whole number"),
        ("quant.all_layers=maybe", "takes true or false"),
        ("calib.samples=0", "calib.samples=1"),
        ("quant=int8,int4_sym", "qpipe -m"),
        ("quant=f16", "did you mean quant=none?"),
        ("quant.desc_act=true", "orders the columns without an index"),
        ("calib=chats.jsonl", "set calib.source=chats.jsonl"),
        ("int8", "write key=value"),
        ("output=${nowhere}", "cannot be resolved"),
        ("verify=fast", "a group of settings"),
        ("model.token=secret", "is not a setting"),
    ],
)
def test_mistakes_are_refused_with_advice(word, advice):
    assert advice in message("model=smollm2_135m", word)


def test_all_mistakes_come_at_once():
    text = message("model=smollm2_135m", "quant=int9", "calib.sample=3", "until=never")
    assert text.count("error:") == 3


def test_a_mistyped_command(capsys):
    assert main(["comapre", "a", "b"]) == 2 and "did you mean `qpipe compare`" in capsys.readouterr().err


def test_a_model_is_required():
    assert "no model is set" in message("quant=int8")


def test_text_stays_as_typed():
    folder = Path("mödel (v2), ${x}=1")
    folder.mkdir()
    settings = settings_of(
        f"model={folder}", "model.revision=1234e56", "output=a b/é,1", "quant.ignored=[*.0.*,lm_head]"
    )
    assert (settings.model.id, settings.model.revision, settings.output) == (str(folder), "1234e56", "a b/é,1")
    assert settings.quant.ignored == ("*.0.*", "lm_head")


def test_hub_ids_and_interpolation():
    settings = settings_of("model=org/Name-1.5B", "output=builds/${model.name}")
    assert (settings.model.id, settings.output) == ("org/Name-1.5B", "builds/Name-1.5B")


def test_sweep_values():
    words = ["model=a,org/B,'./c,d'", "quant.group_size=range(32,97,32)", "quant.ignored=[a,b],[]"]
    assert overrides.parse(words, sweep=True) == {
        "model": ["a", "org/B", "./c,d"],
        "quant.group_size": [32, 64, 96],
        "quant.ignored": [["a", "b"], []],
    }
    with pytest.raises(Refusal, match="has more than"):
        overrides.combinations(overrides.parse(["calib.samples=range(1,1000000000)"], sweep=True))


def test_a_user_folder_extends_every_group():
    user_file("model/mine.yaml", "id: me/mine\nrevision: v2\n")
    user_file("quant/fine.yaml", "defaults: [int4_asym, _self_]\ngroup_size: 32\n")
    user_file("calib/long.yml", "seq_len: 2048\n")
    user_file("target/laptop.yaml", "defaults: [openvino]\ndevice: npu\n")
    folders = user_file("arch/acme.yaml", "defaults: [llama, _self_]\nmodel_types: [acme]\n")
    settings = settings_of("model=mine", "quant=fine", "calib=long", "target=laptop", "arch=acme", folders=folders)
    assert (settings.label, settings.model.revision) == ("mine-fine-laptop", "v2")
    assert (settings.quant.bits, settings.quant.symmetric, settings.quant.group_size) == (4, False, 32)
    assert (settings.calib.seq_len, settings.target.device, settings.target.format) == (2048, "npu", "openvino")
    assert settings.arch == Catalog(folders).mappings()[0]
    assert settings.arch.names.modules["embedding"] == "model.embed_tokens"
    assert "is not one of" in message("model=smollm2_135m", "quant=fine")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_files_as_windows_saves_them(encoding):
    folders = user_file("quant/win.yaml", "# é\r\nbits: 4\r\ngroup_size: 32\r\n", encoding)
    assert settings_of("model=a/b", "quant=win", folders=folders).quant.group_size == 32


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("quant/mine.yaml", "bits: 4\ngroup_sise: 32\n", "did you mean quant.group_size?"),
        ("quant/mine.yaml", "bits: [4\n", "mine.yaml is not valid YAML"),
        ("quant/mine.yaml", "- 4\n", "key: value"),
        ("quant/mine.yaml", "defaults: [int5]\n", "cannot be composed"),
        ("quant/mine.yaml", "group_size: 32\n", "defaults: [int4_sym, _self_]"),
        ("quant/int8.yaml", "bits: 4\n", "has the same name as"),
    ],
)
def test_bad_user_files(name, text, advice):
    assert advice in message("model=a/b", "quant=mine", folders=user_file(name, text))


def test_printed_settings_are_a_config_file_that_gives_them_again(capsys):
    assert main(["model=a/b", "quant=int4_asym", "quant.ignored=[lm_head]", "--cfg"]) == 0
    printed = capsys.readouterr().out
    assert yaml.safe_load(printed)["format_version"] == 1
    (folder,) = user_file("job.yaml", printed)
    assert main(["-cd", folder, "-cn", "job", "--cfg"]) == 0
    assert capsys.readouterr().out == printed
    assert main(["-cd", folder, "-cn", "job", "--cfg", "quant=int8"]) == 0
    changed = yaml.safe_load(capsys.readouterr().out)
    assert (changed["model"]["id"], changed["quant"]["bits"], changed["quant"]["ignored"]) == ("a/b", 8, [])


def test_help_has_every_setting_and_says_what_each_recipe_is_for(capsys):
    assert main(["--help"]) == 0
    shown = capsys.readouterr().out
    assert all(f"{key}=" in shown for key, _, item in leaves(Settings) if "help" in item.metadata)
    assert all(len(purpose) > 30 and purpose in shown for purpose in Catalog().purposes("quant").values())


def test_the_reference_page_is_what_the_schema_says():
    assert reference.PAGE.read_text("utf-8") == reference.text(), "run `python -m tests.reference`"


def test_the_manuals_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in headings}

    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, name, anchor)
