"""The start of a user's text as the model will see it. The plan runs this in a child, as it imports no transformers."""

import tempfile
from pathlib import Path

from qpipe.checkpoint.source import copy_files
from qpipe.checkpoint.tokenizer import import_without_torch, load_tokenizer
from qpipe.solver.calibration.documents import read_documents
from qpipe.solver.calibration.image_rows import read_image_rows
from qpipe.solver.calibration.rendering import rendered
from qpipe.solver.calibration.rows import PACKED_BYTES_READ, TABLES, file_kind
from qpipe.solver.calibration.samples import start_tokens
from qpipe.support.asking import answer_parent
from qpipe.support.files import Json

_TABLE_BYTES, _DOCUMENTS, _CHARACTERS = 2**22, 200, 240


def answer(request: Json) -> Json:
    with tempfile.TemporaryDirectory() as side_files:
        copy_files(request["side_files"], Path(request["source"]), Path(side_files))
        tokenizer, notes = load_tokenizer(Path(side_files)), list[str]()
    file = Path(request["file"])  # only a table can be cut anywhere: a JSON array must be whole
    limit = _TABLE_BYTES if file_kind(file) in TABLES else PACKED_BYTES_READ
    documents = read_documents(file, request["column"], notes, limit)
    images = read_image_rows([file], request["column"], request["images"], limit) if request["images"] != 0 else None
    notes = [note for note in notes if not note.startswith("only the first")]  # the stage reads further
    texts = [rendered(document, tokenizer, notes)[:_CHARACTERS] for document in documents[:_DOCUMENTS]]
    start = tokenizer.decode(start_tokens(tokenizer))
    return {
        "text": (start + "\n\n".join(texts).removeprefix(start))[:_CHARACTERS],
        "notes": list(dict.fromkeys(notes + (images.notes if images else []))),
        "image_share": images.share if images else 0,
    }


if __name__ == "__main__":
    import_without_torch()
    answer_parent(answer)
