# 12.1 GB of F32 weights.
id: bigcode/starcoder2-3b
