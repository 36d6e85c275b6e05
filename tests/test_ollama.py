"""target=ollama, against an Ollama server that verify starts on the loopback address."""

import pytest

from qpipe.errors import Refusal
from qpipe.targets.ollama.accepts import ARCHITECTURES
from tests.families import new_model, saved
from tests.gguf_builds import file_of, keys_of
from tests.models import edit_json
from tests.running import RTN, Build, failed_checks, path_without, plan_of, refused
from tests.test_gguf_families import CASES
from tests.test_gguf_surveyed import CASES as SURVEYED
from tests.zoo import write_tiny

SYSTEM = (
    "{% if messages[0].role != 'system' %}<|turn|>system\nYou are {{ 'Tiny, \"the {{ small\"' }}.<|end|>{% endif %}"
)
TURNS = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}<|turn|>assistant\n"
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
MAPPED = (
    *("bloom", "falcon", "gemma2", "gpt2", "gpt_bigcode", "gpt_neox", "mixtral", "phi3", "qwen2"),
    *("qwen3", "qwen3_moe", "starcoder2"),
)
GEMMA3 = {"query_pre_attn_scalar": 32, "num_hidden_layers": 6, "sliding_window_pattern": 6, "sliding_window": 128}
UNMAPPED = (
    *("deepseek_v3", "falcon_h1", "glm4", "granite", "granitemoehybrid", "lfm2", "lfm2_moe", "minimax_m2", "olmo2"),
    *("qwen2_5_vl", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "smollm3"),
)
WORDS = ("target=ollama", "quant=q8_0", RTN, "verify.max_kl=9")


def checks_of(verdict):
    assert failed_checks(verdict) == {}
    return {own["name"] for own in verdict["fidelity"]["checks"]}


def surveyed(case, folder):
    kind, changes = SURVEYED[case]
    return write_tiny(kind, folder / case, **changes)


def test_the_modelfile_has_the_template_the_system_prompt_the_stops_and_the_sampling(model):
    (model / "chat_template.jinja").write_text("{{ bos_token }}" + SYSTEM + TURNS)
    (model / "generation_config.json").write_text('{"eos_token_id": [2, 4], "do_sample": true, "temperature": 0.6}')
    build = Build(model, *WORDS)
    lines = (build.folder / "Modelfile").read_text().splitlines()
    assert {'PARAMETER stop """<|end|>"""', "PARAMETER temperature 0.6", "PARAMETER repeat_penalty 1"} < set(lines)
    assert 'SYSTEM """You are Tiny, "the {{ small"."""' in lines
    verdict = build.verify()
    assert {"Ollama's prompts", "Ollama's choices"} < checks_of(verdict) and verdict["runtime"].startswith("Ollama")


@pytest.mark.parametrize("template", [NO_SYSTEM + TURNS, '{{ strftime_now(\'%Y-%m-%d\') }}"""\\' + TURNS, None])
def test_other_templates(template, model):
    path = model / "chat_template.jinja"
    path.write_text(template) if template else path.unlink()
    assert ("Ollama's prompts" in checks_of(Build(model, *WORDS).verify())) == bool(template)


def test_a_wrong_modelfile_or_other_weights_fail(model, tiny):
    build = Build(model, *WORDS)
    path = build.folder / "Modelfile"
    good = path.read_text()
    path.write_text(good.replace("assistant\\n", "model\\n"))
    assert set(failed_checks(build.verify())) == {"Ollama's prompts"}
    edit_json(model / "config.json", rope_theta=3.0)
    path.write_text(good.replace("./model.gguf", str(file_of(Build(model, *WORDS)))))
    edit_json(model / "config.json", rope_theta=10000.0)
    assert set(failed_checks(build.verify())) == {"Ollama's choices"}


def test_every_listed_architecture_runs(tmp_path):
    sources = [saved(new_model(case, **CASES[case][1]), tmp_path / case) for case in MAPPED]
    sources.append(saved(new_model("gemma3_text", **GEMMA3), tmp_path / "gemma3"))
    found, failed = {"llama"}, {}
    for source in [*sources, *(surveyed(case, tmp_path) for case in UNMAPPED)]:
        build = Build(source, *WORDS, f"model.text_only={source.name.endswith('_vl')}")
        failed |= {source.name: own} if (own := failed_checks(build.verify())) else {}
        found.add(keys_of(file_of(build))["general.architecture"][0])
    assert failed == {} and found == ARCHITECTURES


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("olmo3", "olmo2 with sliding windows"),
        ("deepseek_v3 with plain queries", "queries of full rank"),
        ("gemma4_text", "not known to run llama.cpp's files of gemma4"),
    ],
)
def test_what_only_llama_cpp_runs_is_refused(case, cause, tmp_path):
    assert cause in refused(surveyed(case, tmp_path), *WORDS)


def test_a_template_that_moves_messages_is_refused_before_the_solve(model):
    (model / "chat_template.jinja").write_text("{% for m in messages | reverse %}{{ m.content }}{% endfor %}")
    with pytest.raises(Refusal, match="more than fixed text"):
        plan_of(model, *WORDS).target.preflight(model)


def test_without_ollama_the_plan_says_so(tiny, monkeypatch):
    monkeypatch.setenv("PATH", path_without("ollama"))
    assert "qpipe setup ollama" in refused(tiny, *WORDS)
    assert any("qpipe setup ollama" in note for note in plan_of(tiny, *WORDS, "until=export").notes)
