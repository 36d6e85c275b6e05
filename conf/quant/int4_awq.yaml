# For those who need AWQ by name: int4_sym has the same format, and less error.
defaults: [int4_sym, _self_]
method: awq
