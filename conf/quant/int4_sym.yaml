# The usual choice for CPUs, GPUs and NPUs: 4-bit weights in symmetric groups.
bits: 4
symmetric: true
group_size: null   # 128, or the nearest size that fits; smaller groups: less error, larger file
ratio: 1.0         # below 1, the most sensitive layers stay at 8 bits
all_layers: false  # true also takes the embedding and the head to 4 bits
max_kl: 1.0
