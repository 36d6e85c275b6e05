"""Checks, estimates, and recipe + target -> a grid for every matrix. No weight is downloaded or read here."""
