"""Locks, scratch, delivery and sweeps: all that knows DVC."""
