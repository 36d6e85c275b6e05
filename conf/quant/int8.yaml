# Almost no error at half the size of BF16: 8-bit weights with one scale a row. It needs no data.
bits: 8
symmetric: ${oc.select:target.symmetric_int8,false}
max_kl: 0.1
