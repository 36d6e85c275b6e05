# 2.5 GB. Gated: accept the licence on the Hub, then run 'hf auth login'.
id: meta-llama/Llama-3.2-1B
