// For any CPU: nothing but vector arithmetic, which clang maps to whatever there is.

#define SIGNED_DOT 0
#define MAD(a, b, c) ((a) * (b) + (c))
#define relax()

// Newton's method, from a first guess made by halving the exponent.
INLINE float root(float x) {
    float guess = as_float((as_int(x) >> 1) + 0x1FC00000);
    for (int i = 0; i < 4; i++) guess = 0.5f * (guess + x / guess);
    return guess;
}

INLINE floats from_halves(shorts halves) {
    ints bits = to_ints(halves), size = bits & 0x7FFF;
    ints normal = (size << 13) + (size < 0x7C00 ? (ints)0x38000000 : (ints)0x70000000);
    return as_floats((size < 0x400 ? as_ints(to_floats(size) * 0x1p-24f) : normal) | (bits & 0x8000) << 16);
}

// For values within a half's range, or NaN. Adding 0.5 leaves a subnormal half in a float's low bits.
INLINE shorts to_halves(floats values) {
    ints size = as_ints(values) & 0x7FFFFFFF;
    ints normal = (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13;
    ints rounded = size < 0x38800000 ? as_ints(as_floats(size) + 0.5f) - 0x3F000000 : size > 0x7F800000 ? (ints)0x7E00 : normal;
    return __builtin_convertvector(rounded | (as_ints(values) >> 16 & 0x8000), shorts);
}

INLINE ints dot_rows(words quants, uint inputs, ints sums) {
#pragma unroll
    for (int i = 0; i < 4; i++) sums += as_ints((quants >> (uint)(8 * i)) & 255u) * (int)(char)(inputs >> 8 * i);
    return sums;
}
DOT_TOKENS_FROM(dot_rows)
