"""Rows with images, in the forms that people train on -> conversations whose images are parts of their messages."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from qpipe.errors import one_line, refusal
from qpipe.solver.calibration.documents import TEXT_COLUMNS, Conversation, document_of
from qpipe.solver.calibration.rows import IMAGE_ENDINGS, PACKED_BYTES_READ, read_rows
from qpipe.support.files import Json
from qpipe.support.spacing import spread

DRAWN_SHARE, LARGEST_SHARE = 1 / 8, 3 / 4  # of the tokens
MOST_ROWS = 256  # unless more are asked for
MOST_IMAGES, LONGEST_SIDE = 8, 1024  # in a row; in pixels
_MARK = "<image>"  # LLaVA's, which data sets for other models use too
_COLUMNS = ("images", "image")  # any other holds images if its values look like some
_PARTS = ("image", "image_url", "input_image")
_FIX = "mend the row, or leave images out with calib.images=0 (for scoring, verify.images=0)."


@dataclass(frozen=True)
class ImageRow:
    place: str  # for messages
    messages: list[Json]  # each content is a list of parts
    images: list[Path | bytes | Image.Image]

    def pictures(self) -> list[Image.Image]:
        """Upright, in RGB on white, and no larger than LONGEST_SIDE."""
        found = []
        for own in self.images:
            picture = _in_eight_bits(ImageOps.exif_transpose(_opened(own))).convert("RGBA")
            picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
            found.append(Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB"))
        return found


@dataclass(frozen=True)
class ImageRows:
    rows: list[ImageRow]  # any leading share of them is evenly spaced over the data
    share: float  # of the tokens that they are given: their share of the rows, up to LARGEST_SHARE
    notes: list[str]

    @property
    def files(self) -> list[Path]:
        return [own for row in self.rows for own in row.images if isinstance(own, Path)]


def _opened(image: Path | bytes | Image.Image) -> Image.Image:
    if isinstance(image, Image.Image):
        return image
    return Image.open(io.BytesIO(image) if isinstance(image, bytes) else image)


def _in_eight_bits(picture: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit and float values. Their range is not stated, so it is taken from the picture."""
    if not picture.mode.startswith(("I", "F")):
        return picture
    values = np.nan_to_num(np.asarray(picture, np.float64))
    values = values - min(values.min(), 0)
    return Image.fromarray((255 * values / (values.max() or 1)).round().astype(np.uint8))


def read_image_rows(
    paths: Sequence[Path], column: str | None, most: int | None, limit: int = PACKED_BYTES_READ
) -> ImageRows:
    """Only the images of the rows that it returns are looked at."""
    found, notes, total = list[tuple[str, Path, Json, list[Any]]](), list[str](), 0
    for path in paths:
        for place, given in read_rows(path, [], limit, with_images=True):
            row, named = _marked(given if isinstance(given, dict) else {"messages": given})
            total += 1
            if any(isinstance(own, str) and own.startswith(("http://", "https://")) for own in named):
                notes.append("qpipe fetches no image from a web address: rows with one are used as text.")
            elif len(named) > MOST_IMAGES:
                notes.append(f"rows with more than {MOST_IMAGES} images are used as text.")
            elif named:
                found.append((f"{path}, {place}", path.parent, row, named))
    if not (found or notes):
        notes.append("no row has an image, so text alone is used. A column called image or images can name some.")
    chosen = [found[at] for at in spread(len(found))[: most or MOST_ROWS]]
    rows = [
        ImageRow(place, _messages(row, column, len(named), place), [_image(own, folder, place) for own in named])
        for place, folder, row, named in chosen
    ]
    return ImageRows(rows, min(len(found) / max(total, 1), LARGEST_SHARE), list(dict.fromkeys(notes)))


def _marked(given: Json) -> tuple[Json, list[Any]]:
    """The row with a mark for each part that is an image, and what names its images, in order."""
    row, in_parts = {str(key).strip().lower(): value for key, value in given.items()}, list[Any]()
    others = [key for key, own in row.items() if key not in TEXT_COLUMNS and _is_image(own)]
    columns = [key for key in _COLUMNS if row.get(key)] or others
    value = row[columns[0]] if columns else []
    listed = [_named(own, "") for own in (value if isinstance(value, list) else [value]) if own]

    def mark(value: Any) -> Any:
        if isinstance(value, dict) and value.get("type") in _PARTS:
            keys = ("image", "image_url", "url", "path", "base64")
            in_parts.extend([_named(value[key], key) for key in keys if value.get(key)][:1])
            return {"type": "text", "text": _MARK}
        if isinstance(value, dict):
            return {key: mark(own) for key, own in value.items()}
        return list(map(mark, value)) if isinstance(value, list) else value

    return mark({key: value for key, value in row.items() if key not in columns}), listed or in_parts


def _is_image(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and _is_image(value[0])
    if isinstance(value, dict):
        return value.keys() == {"bytes", "path"}
    is_name = isinstance(value, str) and len(value) < 512 and "\n" not in value.strip()
    return is_name and "." in value and value.strip().rpartition(".")[2].lower() in IMAGE_ENDINGS


def _named(value: Any, key: str) -> Any:
    if isinstance(value, dict):  # a table's image, or OpenAI's address
        return value.get("bytes") or value.get("path") or value.get("url")
    return f"data:,{value}" if key == "base64" else value


def _image(named: Any, folder: Path, place: str) -> Path | bytes:
    try:
        if isinstance(named, str) and named.startswith("data:"):
            named = base64.b64decode(named.partition(",")[2])
        elif isinstance(named, str):
            named = folder / Path(named.strip().removeprefix("file://").replace("\\", "/")).expanduser()
            if not named.is_file():
                cause = f"{place}, names the image {named}, which is not there."
                raise refusal(cause, f"give paths from the data file's folder, or {_FIX}")
        if not isinstance(named, Path | bytes):
            raise refusal(f"{place}, has an image that is no path, no data: address and no table's image.", _FIX)
        _opened(named).close()
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        reason = "its format is unknown" if isinstance(error, UnidentifiedImageError) else one_line(error, 100)
        raise refusal(f"{place}, has an image that cannot be read: {reason}.", _FIX) from None
    return named


def _messages(row: Json, column: str | None, count: int, place: str) -> list[Json]:
    """Plain text is the answer to its images. Images with no mark open the first question."""
    document = document_of(row, column, place)[0]
    if not isinstance(document, Conversation):
        document = Conversation([{"role": "assistant", "content": document.replace(_MARK, "").strip()}])
    messages = [dict(own) for own in document.messages]
    if (marks := sum(own["content"].count(_MARK) for own in messages)) > count:
        raise refusal(f"{place}, has {marks} places for images, and {count} image(s).", _FIX)
    if not any(own["role"] == "user" for own in messages):
        messages.insert(sum(own["role"] == "system" for own in messages[:1]), {"role": "user", "content": ""})
    first = next(own for own in messages if own["role"] == "user")
    first["content"] = _MARK * (count - marks) + first["content"]
    return [own | {"content": _parts(own["content"])} for own in messages]


def _parts(content: str) -> list[Json]:
    """A chat template sets an image off in its own way."""
    parts: list[Json] = []
    for text in (own.strip("\n") for own in content.split(_MARK)):
        parts += [{"type": "image"}, *[{"type": "text", "text": text}] * bool(text)]
    return parts[1:]
