# Less error than int4_sym in a slightly larger file: 4-bit groups with zero points. Not for NPUs.
bits: 4
symmetric: false
group_size: null   # 128, or the nearest size that fits; smaller groups: less error, larger file
ratio: 1.0         # below 1, the most sensitive layers stay at 8 bits
all_layers: false  # true also takes the embedding and the head to 4 bits
max_kl: 1.0
