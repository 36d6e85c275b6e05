"""Finished builds -> a repository for the Hub."""
