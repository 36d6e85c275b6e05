"""How images are prepared for the types whose processor qpipe cannot load.

Phi-3-vision's is the checkpoint's own code, and Muse Glimmer's needs torchvision.
"""

from qpipe.errors import Findings
from qpipe.support.files import Json
from qpipe.targets.base import TEXT_ONLY

DEFAULTS: dict[str, Json] = {
    "phi3_v": {
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "num_crops": 1,
    },
    "muse_glimmer": {
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "patch_size": 14,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "max_image_tokens": 4096,
    },
}
_BUILT_IN = {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}
_IN_THE_TOWER = {"patch_size": "patch_size", "temporal_patch_size": "patch_temporal", "merge_size": "merge_size"}


def with_defaults(kind: str, stated: Json) -> Json:
    return DEFAULTS[kind] | {key: own for key, own in stated.items() if own is not None}


def check_settings(kind: str, stated: Json, tower: Json, findings: Findings) -> None:
    """`tower` is the config of the vision part."""
    settings, fix = with_defaults(kind, stated), f"use the model's own preprocessor_config.json, or {TEXT_ONLY}"

    def require(key: str, holds: bool, wanted: object) -> None:
        if not holds:
            findings.refuse(f"the image processor has {key}={settings[key]!r}, where GenAI needs {wanted}.", fix)

    for key, usual in DEFAULTS[kind].items():
        own = settings[key]
        if isinstance(usual, list):
            are_numbers = isinstance(own, list) and len(own) == 3 and all(type(one) in (int, float) for one in own)
            require(key, are_numbers and (key == "image_mean" or all(own)), "a number for each colour")
        elif key in _IN_THE_TOWER:
            require(key, own == (wanted := tower.get(_IN_THE_TOWER[key], usual)), f"the tower's {wanted}")
        else:
            require(key, type(own) is int and own > 0, "a positive integer")
    for key, wanted in _BUILT_IN.items():
        require(key, settings.get(key, wanted) == wanted, wanted)
