"""Running a source or a quantized model in torch, and scoring one set of logits against another."""
