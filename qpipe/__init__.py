"""One command from a Hugging Face language model to a quantized build that is proven to run."""

__version__ = "0.1.0"
