// Mali keeps subnormals, and converts either half of a register in one instruction.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define widen_one(pair, upper, unused) ((upper) ? (float)as_half2(pair).y : (float)as_half2(pair).x)
INLINE floats widen_half(words pairs, int upper) { return (floats)EACH_ROW(widen_one, pairs, upper, 0); }
