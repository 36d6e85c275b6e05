"""The families that need no mapping for GGUF, by their language model's type. Verify holds each build to its class."""

from qpipe.targets.gguf.families import attention, gemma, hybrids, latent
from qpipe.targets.gguf.families.base import Family

FAMILIES: dict[str, type[Family]] = {
    name: own
    for module in (attention, gemma, hybrids, latent)
    for own in vars(module).values()
    if isinstance(own, type) and issubclass(own, Family) and own is not Family
    for name in own.types
}
# conda-forge's build has no architecture for these, so that nothing could verify a file.
ONLY_IN_LATER_SOURCE = ("deepseek_v32", "deepseek_v4", "lfm3", "muse_glimmer_text", "qwen4_exp_text")
