"""Files, hashes, the machine and progress bars: helpers with no knowledge of models."""
