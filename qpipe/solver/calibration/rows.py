"""A file of text or of data -> its rows, each with its place for messages."""

import csv
import io
import json
import lzma
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qpipe.errors import one_line, refusal
from qpipe.support import units
from qpipe.support.files import decode, read_text

Rows = Iterator[tuple[str, Any]]

MAX_TEXT_BYTES = 2**30
PACKED_BYTES_READ = 64 * 2**20  # a compressed file or a table is read this far: data sets' shards are huge
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "zstd": "zstd", "lz4": "lz4", "xz": None}
_JSON, _CSV, TABLES = ("json", "jsonl", "ndjson", "jsonlines", "jl"), ("csv", "tsv"), ("parquet", "arrow")
_ARCHIVES = ("zip", "tar", "tgz", "7z", "rar")
DATA_ENDINGS = ("txt", "md", *_JSON, *_CSV, *TABLES, *_CODECS)
IMAGE_ENDINGS = ("png", "jpg", "jpeg", "webp", "gif", "bmp", "tif", "tiff", "avif")


def file_kind(path: Path) -> str:
    """The name's endings that decide how a file is read."""
    endings = path.name.lower().split(".")[1:]
    return ".".join(endings[-2:] if endings and endings[-1] in _CODECS else endings[-1:])


def is_packed(path: Path) -> bool:
    return file_kind(path).rpartition(".")[2] in (*_CODECS, *TABLES)


def read_rows(path: Path, notes: list[str], limit: int = PACKED_BYTES_READ, with_images: bool = False) -> Rows:
    """Plain text is one row. `limit` is for a packed file, and `with_images` for a table."""
    form, last = file_kind(path).partition(".")[0], file_kind(path).rpartition(".")[2]
    cut = f"only the first {units.size(limit)} of text in {path.name} are read."
    if last in _ARCHIVES or form == "tar":
        raise refusal(f"{path} is an archive.", "unpack it, and name its folder or a file in it.")
    if last in TABLES:
        from qpipe.solver.calibration.data_sets import table_rows

        for number, row in enumerate(table_rows(path, last, with_images), 1):
            if limit < 0:
                notes.append(cut)
                return
            limit -= len(str(row))
            yield f"row {number}", row
        return
    text, is_cut = (
        _unpacked(path, _CODECS[last], limit) if last in _CODECS else (read_text(path, MAX_TEXT_BYTES), False)
    )
    notes += [cut] * is_cut
    if form in _JSON:
        yield from _json_rows(text, path, is_cut)
    elif form in _CSV:
        yield from _csv_rows(text, path)
    else:
        if text.lstrip().startswith(('{"', '[{"')):
            notes.append(f"{path.name} starts like JSON, and is read as plain text. Rows need the ending .jsonl.")
        yield "text", text


def _unpacked(path: Path, codec: str | None, limit: int) -> tuple[str, bool]:
    """Whole lines, and whether there are more."""
    import pyarrow

    try:
        with io.BufferedReader(pyarrow.input_stream(path, codec)) if codec else lzma.open(path) as file:
            return decode(file.read(limit) + file.readline(limit), path), bool(file.read(1))
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise refusal(f"{path} cannot be unpacked: {one_line(error)}.", "fetch the file again.") from None


def _json_rows(text: str, path: Path, is_cut: bool) -> Rows:
    """Values one after another, however they are spread over lines; or the items of one array."""
    decoder, position, line, counted = json.JSONDecoder(strict=False), 0, 1, 0
    while True:
        while position < len(text) and (text[position].isspace() or text[position] == "\ufeff"):
            position += 1
        if position == len(text):
            return
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            reason = error.msg if isinstance(error, json.JSONDecodeError) else "nested too deeply or too long"
            fix = "write one JSON value a line, or give a plain text file the ending .txt."
            cause = f"{path}, line {line}, is not valid JSON{' as far as it is unpacked' * is_cut}: {reason}."
            raise refusal(cause, fix) from None
        if isinstance(value, dict) and isinstance(value.get("data"), list) and len(value) == 1:
            value = value["data"]
        if isinstance(value, list) and not (value and is_message(value[0])):
            yield from ((f"item {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"line {line}", value


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _csv_rows(text: str, path: Path) -> Rows:
    """The header names the columns, and shows which separator the spreadsheet used."""
    csv.field_size_limit(MAX_TEXT_BYTES)
    text = re.sub(r"\Asep=.\n", "\n", text)  # Excel's hint
    separator = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    fix = "save it from a spreadsheet, or give a plain text file the ending .txt."
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        lines = (cells for cells in reader if "".join(cells).strip())
        header = [name.strip() for name in next(lines, [])]
        for cells in lines:
            if "".join(cells[len(header) :]).strip():
                cause = f"{path}, line {reader.line_num}, has more CSV fields than its header's {len(header)}."
                raise refusal(cause, f"put the columns' names in the first line, and quote the fields; or {fix}")
            yield f"line {reader.line_num}", {name: (cells[at:] or [""])[0] for at, name in enumerate(header)}
    except csv.Error as error:
        raise refusal(f"{path}, line {reader.line_num}, is not valid CSV: {error}.", fix) from None
