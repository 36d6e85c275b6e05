# 8-bit weights, one scale a row, and a zero point where the runtime takes one. Half the size of BF16, and almost no error.
bits: 8
symmetric: ${oc.select:target.symmetric_int8,false}
max_kl: 0.1
