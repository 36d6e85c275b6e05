"""What the plan says of the parts of a checkpoint that are not the float weights of a language model."""

from qpipe.errors import Findings, some_of
from qpipe.model.source import Description
from qpipe.model.tensors import block_of
from qpipe.support import units


def note_leftovers(model: Description, keeps_mtp: bool, findings: Findings) -> None:
    tensors, count = model.tensors, len(model.info.blocks)
    last = block_of(f"{model.info.blocks[-1]}.")
    if last and any(block_of(name) == (last[0], last[1] + 1) for name in tensors.dropped):
        findings.note(
            f"WARNING: the checkpoint has more blocks than the {count} in config.json. The rest are dropped, "
            "as in transformers, and the build is verified against the shortened model."
        )
    if dropped := sorted([*tensors.dropped, *(() if keeps_mtp else tensors.mtp)]):
        findings.note(f"dropped, as the model does not compute with them: {some_of(dropped, 6)}.")
    if tensors.mtp and keeps_mtp:
        size = units.size(sum(map(tensors.float_size, tensors.mtp)))
        findings.note(f"the multi-token-prediction layers ({size}) are carried in float. Verify does not run them.")
    if tensors.towers and not model.info.vision:
        size = units.size(sum(map(tensors.float_size, tensors.towers)))
        findings.note(f"the vision part ({size}) is carried in float.")
    if model.quantized_as:
        findings.note(
            f"WARNING: the source is quantized already ({model.quantized_as}), so the errors compound, and the "
            "reference is itself quantized: KL is measured from these weights and not from the original. "
            "Use a float release if there is one."
        )
    if tensors.updates:
        findings.note(f"the LoRA adapter is merged into {len(tensors.updates)} weights as they are read.")
