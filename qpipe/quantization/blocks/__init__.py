"""GGUF's block types: what they hold, the search for their scales, and their bytes."""
