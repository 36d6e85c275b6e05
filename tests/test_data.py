"""Calibration and scoring data as people have it."""

import bz2
import gzip
import json
import lzma
from pathlib import Path

import datasets
import pyarrow
import pytest
from pyarrow import parquet

from qpipe.checkpoint.tensors import map_file
from qpipe.checkpoint.tokenizer import load_tokenizer
from qpipe.solver.calibration.documents import Conversation, read_documents
from qpipe.solver.calibration.rendering import rendered
from tests.running import W8A8, Build, plan_of, qpipe, refused
from tests.test_calibration import CHAT, file

CALL = {"type": "function", "function": {"name": "save", "arguments": {"note": "milk"}}}
QUOTED_CALL = {"type": "function", "function": {"name": "save", "arguments": '{"note": "milk"}'}}
SYSTEM = {"role": "system", "content": "Be brief"}


def rows(*values, name="a.jsonl"):
    return file(name, "\n".join(map(json.dumps, values)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_as_it_is_saved(encoding, line_end):
    assert read_documents(file("a.txt", f"één{line_end}two".encode(encoding))) == ["één\ntwo"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", f'{{"text": "a\u2028b", "id": 1}}\n\n{{"text": ""}}\n{json.dumps({"messages": CHAT})}'),
        ("a.JSON", json.dumps([{"content": "a\u2028b"}, {"messages": CHAT}], indent=2)),
        ("a.json", json.dumps({"data": [{"content": "a\u2028b"}, {"messages": CHAT}]})),
        ("a.ndjson", json.dumps("a\u2028b") + "\r\n" + json.dumps(CHAT)),
        ("a.json.gz", gzip.compress((json.dumps({"text": "a\u2028b"}) + "\n" + json.dumps(CHAT)).encode(), mtime=0)),
        (
            "a.jsonl",
            '"a\u2028b"\n{"conversations": [{"from": "human", "value": "Hi"},'
            ' {"role": "assistant", "content": [{"type": "text", "text": "Héllo"}]}]}',
        ),
    ],
    ids=range(6),
)
def test_rows_in_their_usual_forms(name, content):
    assert read_documents(file(name, content)) == ["a\u2028b", Conversation(CHAT)]


@pytest.mark.parametrize(("typed", "role"), [("USER", "user"), (" Human ", "user"), ("Narrator", "Narrator")])
def test_the_usual_roles_are_known_however_they_are_typed(typed, role):
    (chat,) = read_documents(rows({"messages": [{"role": typed, "content": "Hi"}]}))
    assert chat.messages == [{"role": role, "content": "Hi"}]


def test_parquet():
    parquet.write_table(pyarrow.table({"text": ["one", "", None, "two"]}), "a.parquet")
    assert read_documents(Path("a.parquet")) == ["one", "two"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", " \n\n", "holds no text"),
        ("a.jsonl", '{"text": ""}\n{"messages": []}\n', "holds no text"),
        ("a.txt", "one\ncafé".encode("cp1252"), "not UTF-8 text (byte 0xe9 on line 2)"),
        ("a.txt", "one".encode("utf-16-le"), "NUL bytes"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": a}\n', "line 3, is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', 'line 2, has no "text" string'),
        ("a.jsonl", '{"messages": [{"content": "b"}]}\n', "no role"),
        pytest.param("a.jsonl", "[" * 100_000, "nested too deeply", id="deep"),
        ("a.parquet", "text", "not a readable Parquet"),
        ("a.zip", "PK", "is an archive"),
        ("a.jsonl", '{"text": [1, 2]}', "has token ids"),
        ("a.arrow", "text", "not a readable Arrow"),
        ("a.jsonl.zst", "text", "cannot be unpacked"),
        ("a.csv", "id,body\n1,b\n", "its columns: id, body"),
        ("a.csv", "text\none\ntwo, three\n", "line 3, has more CSV fields"),
        ("a.csv", 'text\n"one\n', "not valid CSV"),
    ],
)
def test_bad_files_are_refused_by_the_plan(tiny, name, content, cause):
    assert cause in refused(tiny, *W8A8, f"calib.source={file(name, content)}")


@pytest.mark.parametrize(
    ("ending", "pack"),
    [("bz2", bz2.compress), ("xz", lzma.compress), ("zst", lambda data: pyarrow.compress(data, "zstd", asbytes=True))],
)
def test_a_compressed_file_is_read_to_a_limit_that_is_named(ending, pack):
    path, notes = file(f"a.jsonl.{ending}", pack(b'"one"\n"two"\n"three"\n')), []
    assert read_documents(path, None, notes) == ["one", "two", "three"] and not notes
    assert read_documents(path, None, notes, limit=8) == ["one", "two"] and "only the first" in notes[0]


@pytest.mark.parametrize(
    "content",
    [
        'id,text\n1,"a, ""b""\nc"\n2,NA\n',
        '\ufeffId; Text \r\n1;"a, ""b""\r\nc"\r\n;\r\n2;NA',
        'sep=,\nid, text\n1, "a, ""b""\nc"\n2, NA\n',
        '\ntext\tid\n"a, ""b""\nc"\t1\nNA\n',
    ],
)
def test_csv_as_spreadsheets_save_it(content):
    assert read_documents(file("a.csv", content)) == ['a, "b"\nc', "NA"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": None, "content": "Hi"}, "Hi"),
        ({"messages": [], "text": "Hi"}, "Hi"),
        ({"prompt": "One and", "completion": " two"}, "One and two"),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, Conversation(CHAT)),
        ({"prompt": "Hi", "chosen": CHAT}, Conversation(CHAT)),
        ({"question": "Hi", "answer": "Héllo"}, Conversation(CHAT)),
        ({"instruction": "Hi", "input": "", "output": "Héllo"}, Conversation(CHAT)),
        (
            {"instruction": "Add", "input": "1 2", "output": "Héllo", "system": "Be brief"},
            Conversation([SYSTEM, {"role": "user", "content": "Add\n\n1 2"}, CHAT[1]]),
        ),
        ({"system": "Be brief", "messages": json.dumps(CHAT)}, Conversation([SYSTEM, *CHAT])),
        (
            {"tools": '[{"name": "save"}]', "messages": [{"role": "assistant", "tool_calls": [QUOTED_CALL]}]},
            Conversation([{"role": "assistant", "content": "", "tool_calls": [CALL]}], [{"name": "save"}]),
        ),
    ],
)
def test_each_form_of_row(row, expected):
    assert read_documents(rows(row)) == [expected]


def test_text_that_is_not_read_is_named_and_a_column_picks_it(tiny):
    path = rows({"id": "7", "text": "a title", "body": "the tide went out and left the boats in the mud " * 9})
    assert "body is not read" in " ".join(plan_of(tiny, *W8A8, f"calib.source={path}").notes)
    assert "its columns: id, text, body" in refused(tiny, *W8A8, f"calib.source={path}", "calib.column=bod")
    build = Build(tiny, *W8A8, f"calib.source={path}", "calib.column=body", until="calibrate")
    tokens = map_file(build.root / "calibrate/tokens.safetensors")["tokens"]
    assert load_tokenizer(tiny).decode(tokens[0]).startswith("<s>the tide")
    assert "is not read" not in " ".join(build.plan.notes)
    assert "starts like JSON" in " ".join(plan_of(tiny, f"verify.source={path.rename('a.data')}").notes)


@pytest.mark.parametrize(
    ("message", "kept", "named"),
    [
        ({"role": "chatbot", "content": "Tea"}, "Tea", "the role chatbot"),
        ({"role": "assistant", "content": "I save it", "tool_calls": [CALL]}, "milk", "tool_calls"),
        ({"role": "assistant", "content": "<think>Long ago.</think>Tea"}, "[assistant]Tea", None),
    ],
)
def test_what_a_template_passes_over_is_used_and_named(tiny, message, kept, named):
    tokenizer, notes = load_tokenizer(tiny), []
    tokenizer.chat_template = (
        "{% for m in messages if m.role != 'chatbot' %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}{% endfor %}"
    )
    assert kept in rendered(Conversation([CHAT[0], message]), tokenizer, notes)
    assert [named in note for note in notes] == [True] * bool(named)


@pytest.mark.parametrize("form", ["saved", "saved splits", "files"])
def test_a_folder_gives_each_use_its_split(tiny, form):
    talk = [CHAT[0], {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    train, test = datasets.Dataset.from_list([{"messages": talk}]), datasets.Dataset.from_dict({"text": ["Bye"]})
    if form == "files":
        train.to_parquet("my data/train.parquet")
        test.to_parquet("my data/test.parquet")
    else:
        (train if form == "saved" else datasets.DatasetDict(train=train, test=test)).save_to_disk("my data")
    plan = plan_of(tiny, *W8A8, "calib.source=my data", "verify.source=my data")
    assert read_documents(*plan.calibration.source.local) == [Conversation(talk)]
    assert plan.scoring.start == (plan.calibration.start if form == "saved" else "<s>Bye")
    assert "set calib.split to one of: train" in refused(tiny, *W8A8, "calib.source=my data", "calib.split=dev")


def test_the_plan_shows_the_first_sample_as_text(tiny):
    parquet.write_table(pyarrow.table({"instruction": ["Hi \x1b[2J"], "output": ["Tea"]}), "a [1].parquet")
    shown = qpipe(f"model={tiny}", *W8A8, "calib.source='a [1].parquet'", "until=plan").stdout
    assert r"starts: '<s><|turn|>user\nHi \x1b[2J<|end|><|turn|>assistant\nTea<|end|>'" in shown


def test_a_large_compressed_array_is_previewed(tiny):
    content = json.dumps([{"text": "tide " * 1000}] * 1000, indent=1)
    path = file("a.json.gz", gzip.compress(content.encode()))
    assert plan_of(tiny, *W8A8, f"calib.source={path}").calibration.start.startswith("<s>tide tide")
