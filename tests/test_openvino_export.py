"""The work that an OpenVINO build is spared gives the same results."""

import hashlib
import os
import shutil
import time
from unittest.mock import Mock, patch

import pytest

from qpipe.support import following, hashing
from qpipe.support.environment import cache_folder
from tests.running import RTN, Build, hashes, qpipe
from tests.warm import COLD
from tests.zoo import write_tiny

pytestmark = pytest.mark.filterwarnings("ignore")


def test_the_weights_are_hashed_while_they_are_written(tmp_path, monkeypatch):
    monkeypatch.setattr(following, "REMEMBER_FROM_BYTES", 0)
    monkeypatch.setattr(following, "remember", remember := Mock())
    build = Build(write_tiny("qwen3_moe", tmp_path / "m"), RTN)
    file = build.folder / "openvino_model.bin"
    remember.assert_called_once_with(file, hashlib.md5(build.weights).hexdigest(), "md5", linked=True)


def test_a_file_that_is_written_slowly_is_hashed_to_its_end_and_a_later_edit_is_seen(tmp_path):
    file, pieces = tmp_path / "file", [bytes([number]) * (2**22 + number) for number in range(5)]
    with following.followed(file, 2**24), file.open("wb", buffering=0) as stream:
        for piece in pieces:
            time.sleep(0.1)
            stream.write(piece)
    with patch.object(hashing, "read_into", side_effect=AssertionError("it is read again")):
        assert hashing.file_hash(file, "md5", linked=True) == hashlib.md5(b"".join(pieces)).hexdigest()
    file.write_bytes(edited := b"".join(pieces[::-1]))
    assert hashing.file_hash(file, "md5", linked=True) == hashlib.md5(edited).hexdigest()


def test_a_mapped_model_is_rounded_with_no_torch_and_its_tokenizer_is_converted_alike(tiny, tmp_path):
    (broken := tmp_path / "modules").mkdir()
    (broken / "torch.py").write_text("raise RuntimeError('torch is imported')")
    path = {"PYTHONPATH": f"{broken}{os.pathsep}{os.environ['PYTHONPATH']}"}
    qpipe(f"model={tiny}", "quant=int8", RTN, "until=export", "output=out", env=COLD | path)
    shutil.rmtree(cache_folder() / "tokenizers")
    assert hashes(tmp_path / "out" / "model") == hashes(Build(tiny, "quant=int8", RTN).folder)
