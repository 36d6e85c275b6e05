"""Reports: the output folder, the figures in words, and their pages."""
