# The start of the first English shard of C4, from the Hub (a 320 MB download).
source: c4
