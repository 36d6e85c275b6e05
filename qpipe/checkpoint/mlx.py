"""What is particular to the names and settings of an MLX checkpoint."""

from contextlib import suppress
from pathlib import Path

from qpipe.errors import QpipeError
from qpipe.support.files import Json, read_json

PARTS = ("weight", "scales", "biases")
_STACK = ".switch_mlp."
_NUMBERED = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}  # under block_sparse_moe


def settings_in(config: Json) -> Json:
    """Empty for any other checkpoint."""
    stated = config.get("quantization")
    return stated | {"quant_method": "mlx"} if isinstance(stated, dict) and "bits" in stated else {}


def is_checkpoint(folder: Path) -> bool:
    with suppress(QpipeError):  # no config, or a damaged one
        return folder.is_dir() and bool(settings_in(read_json(folder / "config.json")))
    return False


def grid_of(layer: str, settings: Json) -> Json:
    """A layer's own entry outranks the model's `bits` and `group_size`."""
    return own if isinstance(own := settings.get(layer), dict) else settings


def is_stack(name: str) -> bool:
    return _STACK in name


def expert_name(stack: str, number: int) -> str:
    """A stack's layer or tensor -> the name that transformers' checkpoints give one expert's."""
    owner, _, rest = stack.partition(_STACK)
    layer, dot, key = rest.partition(".")
    return f"{owner}.experts.{number}.{_NUMBERED[layer] if owner.endswith('block_sparse_moe') else layer}{dot}{key}"


def stack_name(expert_layer: str) -> str:
    owner, _, rest = expert_layer.partition(".experts.")
    layer = rest.partition(".")[2]
    return owner + _STACK + next((name for name, own in _NUMBERED.items() if own == layer), layer)
