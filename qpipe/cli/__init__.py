"""Argument handling and terminal output."""
