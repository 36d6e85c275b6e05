"""What the targets in transformers' folder layout share: the files, and running them in torch."""
