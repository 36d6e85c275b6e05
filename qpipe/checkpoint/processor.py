"""A vision-language model's processors."""

import importlib
import sys
from pathlib import Path
from typing import Any

from qpipe.errors import one_line, refusal
from qpipe.support.files import read_json

_ALIKE_FOR_IMAGES: dict[Any, str] = {"smolvlm": "idefics3"}  # its own class insists on a package that only video needs


def load_image_processor(side_files: Path) -> Any:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    try:
        return AutoImageProcessor.from_pretrained(side_files, backend="pil", trust_remote_code=False)
    except Exception as error:  # each processor's class checks its own settings
        cause = f"transformers cannot load the model's image processor: {one_line(error)}"
        raise refusal(cause, "use the model's own preprocessor_config.json, or add model.text_only=true.") from None


def load_processor(side_files: Path, tokenizer: Any) -> Any:
    """What turns a text and its images into the model's inputs. It has no parts for video and sound.

    Those need torchvision, and a build of it that does not match torch's breaks every import of transformers.
    """
    import transformers
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    kind = read_json(side_files / "config.json").get("model_type")
    name = PROCESSOR_MAPPING_NAMES[_ALIKE_FOR_IMAGES.get(kind, kind)]
    images = load_image_processor(side_files)
    whole = _without_torchvision(getattr(transformers, name).__module__, name, type(images).__module__)
    for_images: Any = type(name, (whole,), {"check_argument_for_proper_class": lambda *_: None})
    parts = dict.fromkeys(whole.get_attributes()) | {"image_processor": images}
    settings = whole.get_processor_dict(side_files, local_files_only=True)[0]
    return for_images.from_dict(settings | parts | {"tokenizer": tokenizer})


def _without_torchvision(module: str, name: str, for_pillow: str) -> Any:
    """Pixtral's processor takes a function from the module for torchvision, and the one for Pillow has it too."""
    usual = for_pillow.replace("_pil_", "_")
    if usual in sys.modules:
        return getattr(importlib.import_module(module), name)
    sys.modules[usual] = sys.modules[for_pillow]
    try:
        return getattr(importlib.import_module(module), name)
    finally:
        del sys.modules[usual]
