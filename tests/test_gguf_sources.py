"""GGUF files as sources: whole, split, damaged, and on the Hub."""

import shutil
import struct
from pathlib import Path

import pytest
from gguf import GGUFReader

from tests.gguf_builds import file_of, gguf
from tests.hub import files_of
from tests.running import RTN, computed, hashes, plan_of, qpipe, refused

INT8 = ("quant=q8_0", RTN)


@pytest.fixture
def parts(tiny):
    """Three files, with an embedding in BF16."""
    shutil.copytree(gguf(tiny, *INT8, "quant.ignored=[embed_tokens]", "target.split_size=70kB").folder, "parts")
    found = sorted(Path("parts").iterdir())
    assert len(found) == 3
    return found


def test_any_part_or_the_folder_is_the_whole_file(parts, tiny):
    whole = gguf(file_of(gguf(tiny, *INT8, "quant.ignored=[embed_tokens]")), "quant=q4_0", RTN)
    assert "quantized already (Q8_0), so the errors compound" in " ".join(whole.plan.notes)
    for source in (*parts, "parts"):
        assert hashes(gguf(source, "quant=q4_0", RTN).folder) == hashes(whole.folder)


def test_missing_and_mismatched_parts(parts, tiny):
    kept = parts[1].read_bytes()
    parts[1].unlink()
    assert f"lacks {parts[1].name}" in refused(parts[0])
    shutil.copy(parts[2], parts[1])
    assert f"{parts[1].name} is part 3 of 3 by its header" in refused(parts[0])
    parts[1].write_bytes(kept[:-40])
    assert f"{parts[1].name} in {Path('parts').resolve()} is truncated" in refused(parts[2])
    other = sorted(gguf(tiny, "quant=q4_0", RTN, "target.split_size=36kB").folder.iterdir())
    shutil.copy(other[1], parts[1])
    assert parts[1].name in refused("parts")


def test_a_folder_with_several_models(parts, tiny):
    shutil.copy(file_of(gguf(tiny, "quant=none")), "parts/floats.gguf")
    assert plan_of(parts[1]).settings.model.name == "parts"
    assert "add model.file=floats.gguf" in refused("parts")
    assert "did you mean floats.gguf?" in refused("parts/float.gguf")
    assert "both name a file" in refused(parts[0], "model.file=floats.gguf")
    assert "builds only for GGUF and OpenVINO" in refused("parts/floats.gguf", "target=tensorrt_llm")
    assert not any("compound" in note for note in plan_of("parts", "model.file=floats.gguf").notes)


def test_damaged_and_foreign_files(tiny):
    whole = file_of(gguf(tiny, *INT8)).read_bytes()
    reader, path = GGUFReader(file_of(gguf(tiny, *INT8))), Path("m.gguf")
    at = reader.tensors[0].field.offset + sum(part.nbytes for part in reader.tensors[0].field.parts[:-2])
    for content, cause in (
        (b"", "is not a little-endian GGUF"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (whole[:3000], "is truncated, or has a damaged header"),
        (whole[:at] + struct.pack("<I", 199) + whole[at + 4 :], "token_embd.weight in m.gguf"),
        (whole.replace(b"llama", b"mamba"), "architecture='mamba': another architecture"),
        (whole.replace(b"llama.context_length", b"llama.residual_scale"), "residual_scale="),
        (whole.replace(b"gpt-2", b"other"), "pre-tokenizer 'other'"),
    ):
        path.write_bytes(content)
        assert cause in refused(path)


def test_a_repository_and_a_file_name(hub, parts):
    hub.publish("acme/quants", files_of(Path("parts"), "q8/"))
    words = (f"model=acme/quants/q8/{parts[1].name}", "target=gguf", "quant=q4_0", RTN, "output=out")
    assert "after a download of" in qpipe(*words, "until=plan").stdout and hub.downloads == []
    qpipe(*words, "until=export")
    assert hashes("out/model") == hashes(gguf("parts", "quant=q4_0", RTN).folder)
    qpipe(*words, "until=export", env={"HF_HUB_OFFLINE": "1"})
    assert computed("out") == []
