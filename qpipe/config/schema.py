"""Every setting, with its type, range and meaning."""

from dataclasses import MISSING, dataclass, field
from typing import Any

from qpipe.config.mapping import Mapping

UPSTREAM = {  # each stage, and the stages whose outputs it reads
    "load": (),
    "calibrate": ("load",),
    "quantize": ("load", "calibrate"),
    "export": ("load", "quantize"),
    "verify": ("load", "calibrate", "quantize", "export"),
    "benchmark": ("export",),
}
STAGES = tuple(UPSTREAM)
RECIPE_VERSION = 1


def setting(default: Any, meaning: str, **limits: Any) -> Any:
    """A field with its help text and limits: `choices`, or `low` and `high`."""
    return field(default=default, metadata={"help": meaning, **limits})


@dataclass(frozen=True)
class ModelSettings:
    id: str = setting(MISSING, "a Hub id or a folder")
    name: str = setting("", "the model's name in the output folder and the report")
    revision: str | None = setting(None, "a branch, tag or commit on the Hub; null: main")
    subfolder: str | None = setting(None, "the folder inside it that holds config.json")
    file: str | None = setting(None, "a GGUF file in it, or any part of a split one")
    base: str | None = setting(None, "a LoRA adapter's base model; null: the one that the adapter names")
    text_only: bool = setting(False, "leave out a vision-language model's vision part")
    trust_remote_code: bool = setting(False, "run the model on the checkpoint's own code")
    ignored_keys: tuple[str, ...] = setting((), "keys of config.json that you know to have no effect")


@dataclass(frozen=True)
class NncfSettings:
    awq: bool = setting(False, "run NNCF's AWQ (4 bits, quant.method=nncf)")
    scale_estimation: bool = setting(False, "run NNCF's scale estimation (4 bits, quant.method=nncf)")
    gptq: bool = setting(False, "run NNCF's GPTQ (4 bits, quant.method=nncf)")


@dataclass(frozen=True)
class SolverSettings:
    """For quant.method=corrected, gptq and awq. null is the method's own choice."""

    feedback: bool | None = setting(None, "error compensation: later columns make up for earlier ones")
    correction: float | None = setting(
        None, "asymmetric calibration, on this share of the samples", choices=(0, 0.25, 0.5, 1)
    )
    search: bool | None = setting(None, "each group tries several scales")
    balance: bool | None = setting(None, "activation-aware scaling, folded into the layer before")
    weighting: bool | None = setting(None, "tokens with huge activations count for less")
    guidance: bool | None = setting(None, "rows make up for each other's errors, by their effect on the model's KL")
    device: str = setting("auto", "where it computes; auto: a GPU if there is one", choices=("auto", "cpu", "cuda"))
    processes: int = setting(
        1, "how many share the samples: one a GPU, or on a CPU each with a share of the threads", low=1, high=64
    )


@dataclass(frozen=True)
class QuantSettings:
    name: str = setting("", "the recipe's name in the output folder and the report")
    method: str = setting("auto", "the solver: auto, corrected, gptq, awq, rtn, imatrix, smoothquant or nncf")
    bits: int | None = setting(None, "bits a weight; null keeps floats", choices=(2, 3, 4, 5, 6, 8))
    block: str | None = setting(None, "one of GGUF's block types, such as q4_k; null: uniform groups")
    mix: dict[str, str | None] = field(
        default_factory=dict, metadata={"help": "another GGUF block type for some layers, as in quant.mix.head=q8_0"}
    )
    imatrix: str | None = setting(None, "an importance matrix in llama.cpp's format, in place of calibration")
    fp8: bool = setting(False, "E4M3 weights and inputs: with a scale a tensor, unless quant.dynamic is set")
    kv_cache: str | None = setting(None, "measure scales for an 8-bit KV cache", choices=("fp8", "int8"))
    symmetric: bool = setting(False, "no zero points")
    group_size: int | None = setting(None, "inputs that share a scale; -1: a whole row; null: 128 or what fits", low=-1)
    ratio: float = setting(1.0, "share of the weights at 4 bits; the rest get 8", low=0, high=1)
    all_layers: bool = setting(False, "take the embedding and the head to 4 bits too")
    bits_per_weight: float | None = setting(None, "mix precisions to this mean, scales included", low=0, high=32)
    max_size: str | None = setting(None, "mix precisions so that the build fits this size, such as 4GB")
    ignored: tuple[str, ...] = setting((), "layers that stay float: names, globs, or re:REGEX")
    activation_bits: int | None = setting(None, "bits for the inputs of the blocks' linear layers", choices=(8,))
    smoothing: bool = setting(True, "move activation outliers into the weights (SmoothQuant)")
    smooth_alpha: float | None = setting(None, "SmoothQuant's strength; null: it is searched for", low=0, high=1)
    reduce_range: bool = setting(False, "W8A8 with 7-bit weights, for x86 CPUs without VNNI")
    max_kl: float = setting(1.0, "the recipe's own quality limit, used where verify.max_kl is null", low=0)
    solver: SolverSettings = field(default_factory=SolverSettings)
    nncf: NncfSettings = field(default_factory=NncfSettings)
    effort: str = setting("normal", "the solver's time against its error", choices=("fast", "normal", "high"))
    max_time: str | None = setting(None, "choose the effort and the samples so that the solver fits this, such as 30m")
    fp4: str | None = setting(None, "E2M1 weights, with this kind of scales", choices=("nvfp4", "mxfp4"))
    dynamic: bool = setting(False, "the runtime rounds each layer's inputs too, with scales that it finds as it runs")

    @property
    def has_budget(self) -> bool:
        return self.bits_per_weight is not None or self.max_size is not None

    @property
    def is_weights_only(self) -> bool:
        return not (self.fp8 or self.dynamic or self.activation_bits)

    @property
    def has_ranges(self) -> bool:
        """Whether the quantized model's activations are measured, for static scales."""
        return (self.fp4 is not None if self.dynamic else self.fp8) or self.kv_cache is not None


@dataclass(frozen=True)
class CalibSettings:
    source: str = setting("default", "default, wikitext2, c4, a file, a folder, or a Hub data set: OWNER/NAME")
    samples: int | None = setting(None, "how many samples; null: 32 to 128, by the model's width", low=1, high=65536)
    seq_len: int | None = setting(None, "tokens a sample; null: 512, or the model's limit", low=2, high=131072)
    config: str | None = setting(None, "the data set's config; null: its default")
    split: str | None = setting(None, "the data set's split; null: train")
    column: str | None = setting(None, "the column with the text or the messages; null: by the usual names")
    images: int | None = setting(None, "rows with images; null: by their share of the data", low=0, high=4096)


@dataclass(frozen=True)
class TargetSettings:
    format: str = setting(MISSING, "the file format; target= sets it")
    name: str = setting("", "the target's name in the output folder and the report")
    device: str = setting("cpu", "the hardware that will run the build: cpu, gpu, npu, or a GPU's name")
    split_size: str | None = setting(None, "the largest file of a split GGUF, such as 4GB")
    save_imatrix: bool = setting(False, "write quant.method=imatrix's matrix beside the GGUF")
    float_vision: bool = setting(False, "keep a vision part float, where the target would give it 8 bits")
    gptq_v2: bool = setting(False, "store GPTQ's zero points in its second format")
    layout: str = setting("unified", "TensorRT-LLM's kind of checkpoint", choices=("unified", "classic"))
    tp: int = setting(1, "tensor-parallel ranks, for vLLM and TensorRT-LLM", low=1, high=128)
    pp: int = setting(1, "TensorRT-LLM's pipeline stages", low=1, high=128)
    symmetric_int8: bool = setting(False, "quant=int8 has no zero points here, unless quant.symmetric says otherwise")


@dataclass(frozen=True)
class VerifySettings:
    source: str = setting("default", "the scoring text, in any form that calib.source takes")
    samples: int | None = setting(None, "how many samples; null: 8; 4 from 1B weights; 2 from 4B", low=1, high=65536)
    seq_len: int | None = setting(None, "tokens a sample; null: 512, or the model's limit", low=2, high=131072)
    max_kl: float | None = setting(None, "the KL limit; null: the recipe's. Above 1, a broken build passes", low=0)
    config: str | None = setting(None, "the data set's config; null: its default")
    split: str | None = setting(None, "the data set's split; null: test, or else validation")
    column: str | None = setting(None, "the column with the text or the messages; null: by the usual names")
    images: int | None = setting(None, "rows with images; null: by their share of the data", low=0, high=4096)
    answer_tokens: int = setting(40, "the longest answer to each of the questions", low=8, high=8192)
    long_prompt: int = setting(2048, "tokens in the long prompt, or the model's limit; 0: none", low=0, high=1048576)
    tasks: tuple[str, ...] = setting((), "lm-evaluation-harness tasks: names, YAML files, or folders of them")
    task_limit: int | None = setting(None, "documents of each task; null: all", low=1)
    min_recovery: float | None = setting(None, "fail under this share of a task score, such as 0.98", low=0)


@dataclass(frozen=True)
class BenchmarkSettings:
    prompt_tokens: int = setting(64, "length of the timed prompt", low=1, high=131072)
    new_tokens: int = setting(32, "tokens generated in each timed run", low=2, high=131072)
    runs: int = setting(3, "timed runs; the median is reported", low=1, high=1000)
    time_source: bool = setting(True, "time the float source too, in the same runtime")
    context_tokens: int | None = setting(
        None, "give the memory at this length; null: 4096, or the model's limit", low=1
    )


@dataclass(frozen=True)
class Settings:
    model: ModelSettings
    quant: QuantSettings
    target: TargetSettings
    arch: Mapping | None = None
    calib: CalibSettings = field(default_factory=CalibSettings)
    verify: VerifySettings = field(default_factory=VerifySettings)
    benchmark: BenchmarkSettings = field(default_factory=BenchmarkSettings)
    until: str = setting(STAGES[-1], "stop after the plan or a stage", choices=("plan", *STAGES))
    output: str | None = setting(None, "the build's folder; null: outputs/<model>-<quant>-<target>")
    threads: int | None = setting(
        None, "null: every core, or OMP_NUM_THREADS. Never changes the build", low=1, high=1024
    )
    max_memory: str | None = setting(None, "refuse a plan that needs more, such as 8GB; null: what is free")
    remote: str | None = setting(None, "a DVC remote that machines share stages through: a name, a URL or a folder")
    format_version: int = setting(RECIPE_VERSION, "version of these settings", low=1, high=RECIPE_VERSION)

    @property
    def stages(self) -> tuple[str, ...]:
        """The stages that this run goes through."""
        return () if self.until == "plan" else STAGES[: STAGES.index(self.until) + 1]

    @property
    def label(self) -> str:
        return f"{self.model.name}-{self.quant.name}-{self.target.name}"
