// In place of multiply.cl for BF16 weights, where vdpbf16ps does two products in the time of one fused one.
// A word of weights is a pair of neighbouring columns, and ops/round_bf16.cl has left the inputs as such pairs.

#define RUN 8  // words that stay in registers while the tokens go by: half a block

INLINE floats dot_pairs(words pairs, uint inputs, floats sums) {
    ints bits = as_ints(sums);
    EACH_REGISTER(bits, out = part(bits); __asm__("vdpbf16ps %2, %1, %0" : "+v"(out) : "v"(part(pairs)), "v"((simd)(int)inputs)));
    return as_floats(bits);
}

INLINE void multiply_run(floats *sums, CURSOR at, int first, int length, const uint *x, int count) {
    words w[RUN];
    at += first, x += first / 16 * Q8_TOKENS * 16 + first % 16;
    EACH_OF(j, length, w[j] = at[j]; FETCH_AHEAD(at + j, 1))
#pragma nounroll
    for (int t = 0; t < count; t += TOGETHER, x += 16 * TOGETHER) {
        floats own[TOGETHER];
        EACH_OF(i, TOGETHER, own[i] = sums[t + i])
        EACH_OF(j, length, EACH_OF(i, TOGETHER, own[i] = dot_pairs(w[j], x[16 * i + j], own[i])))
        EACH_OF(i, TOGETHER, sums[t + i] = own[i])
    }
}

INLINE void multiply(floats *sums, WEIGHTS weights, int row, int slice, int cols, INPUTS, int token, int count,
                     local uint4 *on_chip) {
    for (int t = 0; t < count; t += TOGETHER) EACH_OF(i, TOGETHER, sums[t + i] = 0.0f)
    int whole = ROW_WORDS / RUN * RUN;
#pragma nounroll
    for (uint first = 0; first < whole; first += RUN) multiply_run(sums, first_step(row), first, RUN, (const uint *)x_floats, count);
    if (ROW_WORDS % RUN) multiply_run(sums, first_step(row), whole, ROW_WORDS % RUN, (const uint *)x_floats, count);
}
