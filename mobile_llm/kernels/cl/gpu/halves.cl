// Widens the halves in a vector of words with no arithmetic on subnormals, which some GPUs flush: many real scales
// are below 6.1e-5. The exponent is moved to the top of a float's, so that infinities and NaNs stay what they are.
// Read as a normal number n, a subnormal half is 2n - 2^-14, which is below n for no other half.

INLINE float widen_one(uint pair, int upper, int unused) {
    uint bits = upper ? pair : pair << 16;
    float n = as_float((bits >> 3 & 0x0FFFE000u) | 0x70000000u);
    return as_float(as_uint(fmin(n * 0x1p-112f, mad(n, 0x1p-111f, -0x1p-14f))) | (bits & 0x80000000u));
}

INLINE floats widen_half(words pairs, int upper) { return (floats)EACH_ROW(widen_one, pairs, upper, 0); }
