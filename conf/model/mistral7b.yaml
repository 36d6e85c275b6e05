# 14.5 GB of BF16 shards.
id: mistralai/Mistral-7B-v0.3
