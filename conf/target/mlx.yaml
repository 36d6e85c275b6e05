# A folder for mlx-lm, on Apple silicon.
format: mlx
device: gpu  # gpu or cpu; the files are the same
