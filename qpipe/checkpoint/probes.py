"""Awkward texts, on which two tokenizers are compared."""

PROBES = (
    "The capital of France is",
    "Hello, world! It's 3.14159, isn't it? I'LL pay $1,234,567.89.",
    " one leading space,  two spaces,\ttab and a trailing space ",
    "def f(x):\n    return x ** 2  # square\n\n\nprint(f(12345))\nrows = [\n    1,   23,\n]\n",
    "naïve café Straße Ελληνικά Привет 日本語のテキスト 한국어 مرحبا 🙂",
)
