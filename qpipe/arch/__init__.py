"""A mapping and a config.json -> a ModelSpec; the model as a stream of torch blocks."""
