"""Where the kernels run: on a CUDA device, or on the CPU in Triton's interpreter."""

import triton

# Triton reads TRITON_INTERPRET when a kernel is defined, so the choice holds for the whole process.
INTERPRETED: bool = triton.knobs.runtime.interpret
