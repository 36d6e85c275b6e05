"""Rows with images -> the model's inputs, as its own processor and chat template make them. Each row is one sample."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from qpipe.checkpoint.processor import load_processor
from qpipe.checkpoint.tokenizer import load_tokenizer
from qpipe.errors import QpipeError, one_line
from qpipe.model.images import ImageSample, encoded, image_token_of
from qpipe.model.stream import StreamedModel, Weights
from qpipe.solver.calibration.drawn import drawn_rows
from qpipe.solver.calibration.image_rows import DRAWN_SHARE, MOST_ROWS, ImageRow, read_image_rows
from qpipe.solver.calibration.sources import Use
from qpipe.solver.workers import Workers
from qpipe.support.files import Json

_MOST_TOKENS = 8192  # up to a row's last image
_UNTILED = {"do_image_splitting": False, "crop_to_patches": False}  # a drawn picture is small, and tiles enlarge it


class Preparer:
    """With the processor in `folder`, and raises whatever that does. `length` tokens are kept after the last image."""

    def __init__(self, model: StreamedModel, folder: Path, length: int, is_drawn: bool) -> None:
        if (token := image_token_of(model.module)) is None:
            raise ValueError(f"{model.label} has no token for images, or takes no features of them")
        self._positions, self._token, self._length = model.info.max_positions, token, length
        self._processor = load_processor(folder, load_tokenizer(folder))
        for key, value in _UNTILED.items():
            if is_drawn and hasattr(self._processor.image_processor, key):
                setattr(self._processor.image_processor, key, value)

    def sample(self, row: ImageRow) -> ImageSample:
        text, start = self._rendered(row), self._processor.tokenizer.bos_token
        has_start = bool(start) and text.startswith(start)
        options = {"add_special_tokens": not has_start, "padding": False, "truncation": False}
        made = self._processor(text=[text], images=[row.pictures()], return_tensors="pt", **options)
        inputs = {key: own for key, own in made.items() if isinstance(own, Tensor) and key != "attention_mask"}
        tokens = inputs.pop("input_ids")
        if not len(places := torch.nonzero(tokens[0].eq(self._token))):
            raise ValueError(f"its processor does not mark an image with config.json's token {self._token}")
        if (answer := int(places[-1]) + 1) >= (most := min(self._positions, _MOST_TOKENS)):
            raise ValueError(f"the images end past token {most}")
        end = min(answer + self._length, self._positions)
        inputs = {key: own[:, :end] if key.endswith("token_type_ids") else own for key, own in inputs.items()}
        return ImageSample(tokens[:, :end], inputs)

    def _rendered(self, row: ImageRow) -> str:
        """In plain form where the model has no chat template that places the images."""
        tokenizer, mark = self._processor.tokenizer, str(self._processor.image_token)
        with suppress(Exception):  # a template is code, and can raise anything
            template = self._processor.chat_template
            template = template.get("default") if isinstance(template, dict) else template
            text = tokenizer.apply_chat_template(copy.deepcopy(row.messages), chat_template=template, tokenize=False)
            if text.count(mark) == len(row.images):
                return text
        return "\n".join("".join(part.get("text", mark) for part in own["content"]) for own in row.messages)


def image_samples(
    model: StreamedModel, paths: Sequence[Path], text: Json, use: Use, workers: Workers, notes: list[str]
) -> Iterator[tuple[ImageSample, ImageSample]]:
    """Each with its pixels, and as the source's vision part encodes it. `text` is a stage's input.

    A row that the processor or the model rejects is left out with a note.
    """
    failed = list[str]()

    def encode(prepared: tuple[str, ImageSample]) -> ImageSample | str:
        try:
            return encoded(prepared[1], Weights(model, model.source.floats))
        except MemoryError:
            raise
        except Exception as error:
            return f"{prepared[0]}: {one_line(error, 200)}"

    rows = _prepared(model, paths, text, use, failed, notes)
    while wave := list(islice(rows, workers.threads)):
        for (_, sample), result in zip(wave, workers.map(encode, wave), strict=True):
            if isinstance(result, str):
                failed.append(result)
            else:
                yield sample, result
    notes += [f"the images of {len(failed)} row(s) cannot be used. One is {min(failed)}"] if failed else []


def _prepared(
    model: StreamedModel, paths: Sequence[Path], text: Json, use: Use, failed: list[str], notes: list[str]
) -> Iterator[tuple[str, ImageSample]]:
    """As many as are asked for, or as fill the images' share of the tokens."""
    asked, is_drawn = text["images"]["rows"], text["images"]["drawn"]
    rows: Iterable[ImageRow] = drawn_rows(use, asked or MOST_ROWS)
    share = DRAWN_SHARE
    if not is_drawn:
        found = read_image_rows(paths, text["column"], asked)
        rows, share = found.rows, found.share
        notes += found.notes
    if not (left := share * text["windows"] * text["length"]):
        return
    try:
        preparer = Preparer(model, model.source.side_files, text["length"], is_drawn)
    except Exception as error:  # each processor's class checks its own settings
        notes.append(f"no image is used, as the model's processor does not load: {cause_of(error)}")
        return
    for row in rows:
        try:
            sample = preparer.sample(row)
        except Exception as error:  # of a processor, or of an image's decoder
            failed.append(f"{row.place}: {one_line(error, 200)}")
            if is_drawn:  # the others would fail alike
                return
            continue
        yield row.place, sample
        if not asked and (left := left - sample.tokens.numel()) <= 0:
            return


def cause_of(error: Exception) -> str:
    return error.problems[0].cause if isinstance(error, QpipeError) else one_line(error, 200)
