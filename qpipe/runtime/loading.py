"""`qpipe.from_quantized`."""

import os
import warnings
from collections.abc import Mapping
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoConfig, GenerationConfig

from qpipe.checkpoint.packed_layers import reader_of
from qpipe.checkpoint.quantized import method_of
from qpipe.errors import nearest, one_line, refusal, some_of
from qpipe.model.classes import empty_model
from qpipe.runtime import placing
from qpipe.runtime.filling import Filler
from qpipe.runtime.fusing import fuse_attention, fuse_mlp
from qpipe.runtime.layers import PackedLinear
from qpipe.runtime.layouts import Setting
from qpipe.runtime.mlx_tensors import for_class
from qpipe.runtime.placing import Device
from qpipe.runtime.reading import Contents
from qpipe.runtime.saving import make_savable
from qpipe.runtime.state import StoredState
from qpipe.runtime.stored import StoredModel
from qpipe.support.files import Json, read_json

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "token")
_OTHER_SPELLINGS = {"torch_dtype": "dtype", "use_auth_token": "token", "use_tritonv2": "use_triton"}
_WITHOUT_EFFECT = (  # AutoGPTQ's, for kernels and ways of loading that qpipe does not have
    *("low_cpu_mem_usage", "use_cuda_fp16", "disable_exllama", "disable_exllamav2", "use_marlin", "use_qigen"),
    *("resume_download", "trainable", "proxies"),
)
_LABELS = ({"quant_method"}, {"checkpoint_format", "format", "version"})
_WARM_ROWS = tuple(2**power for power in range(12))  # one for each tuning of the kernels


class QuantizeConfig(dict[str, Any]):
    """Reads as AutoGPTQ's object does, too."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(f"the checkpoint's settings have no {key}")
        return self[key]

    def to_dict(self) -> Json:
        return dict(self)


def from_quantized(
    model_name_or_path: str | os.PathLike[str],
    device_map: Mapping[str, Device] | Device | None = None,
    max_memory: Mapping[int | str, int | str] | None = None,
    device: Device | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    use_triton: bool | None = None,
    warmup_triton: bool = False,
    inject_fused_attention: bool = False,
    inject_fused_mlp: bool = False,
    quantize_config: Any = None,
    checkpoint_format: str | None = None,
    model_basename: str | None = None,
    use_safetensors: bool | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    trust_remote_code: bool = False,
    attn_implementation: str | None = None,
    round_activations: bool = True,
    **options: Any,
) -> "PreTrainedModel":
    """A transformers model with packed layers, from a GPTQ, AWQ, compressed-tensors, ModelOpt or MLX checkpoint.

    Args:
        model_name_or_path: a folder, a qpipe output folder, or a Hub id.
        device_map: a device, a device for each module, or "auto" to fill the GPUs and then the CPU.
        max_memory: for "auto", what each GPU may take, as in `{0: "20GiB"}`.
        device: for the whole model. The default is the first GPU, or the CPU.
        dtype: of the activations. The default is the checkpoint's, but bfloat16 for float16 on a CPU, and float16 for
            float32 on a GPU.
        use_triton: None uses the kernels wherever they can run, True insists on them, False uses plain torch.
        warmup_triton: compile and tune the kernels now, for every batch size.
        inject_fused_attention: one product for the query, key and value.
        inject_fused_mlp: one product for the gate and up projections, with their activation.
        quantize_config: over the checkpoint's own settings, but for its format: a dict, or an object with `to_dict()`.
        checkpoint_format: "gptq" or "gptq_v2", where the checkpoint's label for its zero points is wrong.
        model_basename: the weights' file name without its ending, where it is not a usual one.
        use_safetensors: True reads no pickle, and False prefers one. A pickle is read without running any code.
        revision: a branch, tag or commit on the Hub.
        subfolder: the folder inside the repository that holds config.json.
        trust_remote_code: run the checkpoint's own model class.
        attn_implementation: as in transformers.
        round_activations: False keeps the inputs of W8A8, FP8 and NVFP4 layers float.
        options: `cache_dir`, `force_download`, `local_files_only` and `token`, and AutoGPTQ's other keywords.

    Raises:
        qpipe.Refusal: with the cause and the fix.
    """
    options = _checked(options)
    dtype, use_triton = options.get("dtype", dtype), options.get("use_triton", use_triton)
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    stored = StoredModel(os.fspath(model_name_or_path), subfolder or "", {**hub, "revision": revision})
    settings = _settings(stored, quantize_config, checkpoint_format)
    reader_of(settings)  # refuses another format before any weight is fetched
    if device is not None and device_map is not None:
        raise refusal("device and device_map are both given.", "pass one of them.")
    asked = next((own for own in (device, device_map) if own is not None), "auto" if max_memory else None)
    asked = (0 if torch.cuda.is_available() else "cpu") if asked is None else asked
    is_spread = isinstance(asked, str) and asked in placing.STRATEGIES
    rooms = placing.rooms_of(max_memory) if is_spread else {}
    named = asked if isinstance(asked, Mapping) else {} if is_spread else {"": asked}
    places = {name: placing.as_device(own) for name, own in named.items()}
    dtype = activation_type(dtype, stored.config, any(own.type != "cpu" for own in (*places.values(), *rooms)))

    model = _empty_model(stored, dtype, trust_remote_code, attn_implementation)
    tensors = stored.tensors(model_basename, settings, use_safetensors)
    tensors = for_class(model, tensors, settings) if method_of(settings) == "mlx" else tensors
    contents = Contents(tensors, settings, round_activations)
    filler = Filler(model, contents)
    if is_spread:
        sizes = {part: filler.size_of(part) for part in placing.parts_of(model)}
        places = placing.spread(sizes, rooms, evenly=asked != "sequential")
    filler.put_layers(places, Setting(torch.device("cpu"), dtype, use_triton))
    filler.put_floats(places)
    if unused := filler.unused():
        warnings.warn(f"{type(model).__name__} has no place for {some_of(unused)}: check config.json.", stacklevel=2)
    for wanted, fuse, what in (
        (inject_fused_attention, fuse_attention, "attention"),
        (inject_fused_mlp, fuse_mlp, "MLP"),
    ):
        if wanted and (left := fuse(model)):
            warnings.warn(
                f"the {what} of {left} block(s) is not fused: its layers are not quantized alike.", stacklevel=2
            )
    _finish(model, stored, places, warmup_triton)
    StoredState(contents, filler.float_placements, filler.twins).attach(model)
    make_savable(model, stored, settings)
    model.quantize_config = QuantizeConfig(settings)
    return model.eval()


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    known = (*_HUB_OPTIONS, *_OTHER_SPELLINGS, *_WITHOUT_EFFECT)
    if unknown := sorted(set(options) - set(known)):
        guess = nearest(unknown[0], [*known, *from_quantized.__annotations__], cutoff=0.75)
        hint = f"; did you mean {guess!r}?" if guess else "."
        raise TypeError(f"from_quantized() has no argument {unknown[0]!r}{hint}")
    if options.get("trainable"):
        raise refusal("trainable=True cannot apply: the packed layers have no backward pass.", "train with GPTQModel.")
    if options.get("proxies"):
        raise refusal("the Hub's client takes no proxies argument.", "set HTTPS_PROXY.")
    return {_OTHER_SPELLINGS.get(key, key): value for key, value in options.items() if value or key == "use_auth_token"}


def _settings(stored: StoredModel, given: Any, checkpoint_format: str | None) -> Json:
    given, own = given.to_dict() if hasattr(given, "to_dict") else given or {}, stored.settings()
    if not isinstance(given, Mapping):
        raise refusal(f"quantize_config is {given!r}.", 'pass the settings themselves, as in {"bits": 4}.')
    # Other tools' config objects always name a format, their default, so the files' own label wins.
    labels = [key for keys in _LABELS if own.keys() & keys for key in keys]
    settings = own | {key: value for key, value in given.items() if key not in labels}
    if not settings:
        cause = f"{stored.location} has neither quantize_config.json nor a quantization_config in config.json."
        raise refusal(cause, 'load a float model with transformers; for a GPTQ one, pass quantize_config={"bits": 4}.')
    settings = {key: getattr(value, "value", value) for key, value in settings.items()}  # other tools' enums
    return settings | ({"checkpoint_format": checkpoint_format} if checkpoint_format else {})


def activation_type(asked: torch.dtype | str | None, config: Json, on_gpu: bool) -> torch.dtype:
    if asked in (None, "auto"):
        own = config.get("dtype") or config.get("torch_dtype") or "float32"
        asked = {("float16", False): "bfloat16", ("float32", True): "float16"}.get((own, on_gpu), own)
    found = getattr(torch, asked, None) if isinstance(asked, str) else asked
    if not isinstance(found, torch.dtype) or found not in (torch.float16, torch.bfloat16, torch.float32):
        raise refusal(f"dtype={asked} is not a type for activations.", "use float16, bfloat16 or float32.")
    return found


def _empty_model(stored: StoredModel, dtype: torch.dtype, trusted: bool, attention: str | None) -> Any:
    try:
        config = AutoConfig.from_pretrained(
            stored.location, subfolder=stored.subfolder, trust_remote_code=trusted, **stored.hub
        )
        for own in (config, config.get_text_config()):
            vars(own).pop("quantization_config", None)
        return empty_model(config, trusted, dtype=dtype, attn_implementation=attention, experts_implementation="eager")
    except Exception as error:  # any model's code can raise anything
        cause = f"transformers cannot build the model of {stored.location}: {one_line(error)}"
        fix = "correct config.json; a model with code of its own needs trust_remote_code=True."
        raise refusal(cause, f"leave attn_implementation out, or {fix}" if attention else fix) from None


def _finish(model: Any, stored: StoredModel, places: dict[str, torch.device], warm_up: bool) -> None:
    for layer in (own for own in model.modules() if isinstance(own, PackedLinear)):
        layer.pack()
        is_tuned = layer.kernel == "triton" and layer.setting.device.type == "cuda"
        for rows in _WARM_ROWS if warm_up and is_tuned else ():
            layer(torch.zeros(rows, layer.in_features, dtype=layer.setting.dtype, device=layer.setting.device))
    if len(set(places.values())) > 1:
        for name, module in model.named_modules():
            if name and name in places:
                placing.bridge(module, places[name])
    if path := stored.find("generation_config.json"):
        model.generation_config = GenerationConfig.from_dict(read_json(path))
    model.hf_device_map = {name: str(own) for name, own in places.items()}
    model.get_memory_footprint = MethodType(_footprint, model)


def _footprint(model: Any, return_buffers: bool = True) -> int:
    """The packed layers are weights, so they count without the buffers too."""
    packed = 0 if return_buffers else sum(own.nbytes for own in model.modules() if isinstance(own, PackedLinear))
    return packed + type(model).get_memory_footprint(model, return_buffers)
