"""Lazy readers of checkpoints, in folders and on the Hub."""
