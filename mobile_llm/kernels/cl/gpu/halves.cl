// The halves in a vector of words, widened by loads, which need no cl_khr_fp16 and keep subnormal scales.

#if VECTOR == 4
#define both_halves(pairs) vload_half8(0, (const half *)&pairs)
#else
#define both_halves(pairs) vload_half4(0, (const half *)&pairs)
#endif

INLINE floats widen_half(words pairs, int upper) { return upper ? both_halves(pairs).odd : both_halves(pairs).even; }
