// AVX-512 with VNNI (a vector is two registers), or AVX2 with or without VNNI (one).
// Instructions are named in assembly, because the signatures of clang's builtins change between its versions.

#if VECTOR == 32
typedef VECTOR_OF(int, 16) simd;
typedef VECTOR_OF(ushort, 16) simd_halves;
#define EACH_REGISTER(result, code) { simd both[2]; { const int upper = 0; simd out; code; both[0] = out; } { const int upper = 1; simd out; code; both[1] = out; } ints joined; joined.lo = both[0], joined.hi = both[1]; result = joined; }
#define part(v) (upper ? (v).hi : (v).lo)
#define IN "v"
#else
typedef ints simd;
#define EACH_REGISTER(result, code) { simd out; code; result = out; }
#define part(v) (v)
#define IN "x"
#endif

#define MAD fused
#ifdef VNNI
#define SIGNED_DOT 0
#else
#define SIGNED_DOT 1
#define SLOW_BROADCAST
#endif

INLINE float root(float x) {
    __asm__("vsqrtss %0, %0, %0" : "+x"(x));
    return x;
}

INLINE floats from_halves(shorts halves) {
    ints wide;
    EACH_REGISTER(wide, __asm__("vcvtph2ps %1, %0" : "=" IN(out) : IN(part(halves))));
    return as_floats(wide);
}

INLINE shorts to_halves(floats values) {
#if VECTOR == 32
    simd_halves low, high;
    __asm__("vcvtps2ph $0, %1, %0" : "=v"(low) : "v"(values.lo));
    __asm__("vcvtps2ph $0, %1, %0" : "=v"(high) : "v"(values.hi));
    shorts halves;
    halves.lo = low, halves.hi = high;
#else
    shorts halves;
    __asm__("vcvtps2ph $0, %1, %0" : "=x"(halves) : "x"(values));
#endif
    return halves;
}

INLINE words look_up(words nibbles, int high, uint4 values_of) {
    ints indexes = as_ints((nibbles >> (uint)(4 * high)) & 0x0F0F0F0Fu), place = IOTA & 3, values;
    ints table = place == 0 ? (ints)values_of.x : place == 1 ? (ints)values_of.y : place == 2 ? (ints)values_of.z : (ints)values_of.w;
    EACH_REGISTER(values, __asm__("vpshufb %2, %1, %0" : "=" IN(out) : IN(part(table)), IN(part(indexes))));
    return as_words(values);
}

#ifdef VNNI

INLINE ints dot_rows(words quants, uint inputs, ints sums) {
    EACH_REGISTER(sums, out = part(sums); __asm__(VNNI " %2, %1, %0" : "+" IN(out) : IN(part(quants)), IN((simd)(int)inputs)));
    return sums;
}
DOT_TOKENS_FROM(dot_rows)

#else

// vpmaddubsw multiplies unsigned by signed bytes into 16-bit pairs, which hold several words' worth of small quants.
// Whole signed bytes would overflow it, so they give their signs to the inputs.
typedef VECTOR_OF(short, 16) pairs;

INLINE void dot_tokens(ints *sums, int tokens, const words *q, int count, const uint *x, int largest) {
    int run = 32767 / (2 * 127 * largest);
    run = run >= count ? count : run >= 4 ? 4 : run >= 2 ? 2 : 1;
    pairs narrow[4];
#pragma unroll
    for (int j = 0; j < count; j++) {
        words sizes = q[j];
        if (largest > 127) __asm__ volatile("vpabsb %1, %0" : "=x"(sizes) : "x"(q[j]));
#pragma unroll
        for (int t = 0; t < 4; t++) {
            if (t >= tokens) continue;
            words inputs = x[12 * t + j];
            pairs product;
            if (largest > 127) __asm__("vpsignb %1, %0, %0" : "+x"(inputs) : "x"(q[j]));
            __asm__("vpmaddubsw %2, %1, %0" : "=x"(product) : "x"(sizes), "x"(inputs));
            narrow[t] = j % run ? narrow[t] + product : product;
            if ((j + 1) % run) continue;
            ints wide;
            __asm__("vpmaddwd %2, %1, %0" : "=x"(wide) : "x"(narrow[t]), "x"((pairs)(short)1));
            sums[t] += wide;
            if (run == 1) __asm__ volatile("" : "+x"(sums[t]));  // else clang regroups the sums, and spills their terms
        }
    }
}

#endif

#define relax() __asm__ volatile("pause")
