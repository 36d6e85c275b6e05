# 4-bit symmetric groups by activation-aware scales and clipping. int4_sym has the same format, and less error.
defaults: [int4_sym, _self_]
method: awq
