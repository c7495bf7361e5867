// In place of floats.cl for BF16 weights, where vdpbf16ps does two products in the time of one fused one.
// A word of weights is a pair of neighbouring columns, and round_bf16.cl has left the inputs as such pairs.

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
        EACH_OF(i, TOGETHER, own[i] = sums[(t + i) * VECTORS])
        EACH_OF(j, length, EACH_OF(i, TOGETHER, own[i] = dot_pairs(w[j], x[16 * i + j], own[i])))
        EACH_OF(i, TOGETHER, sums[(t + i) * VECTORS] = own[i])
    }
}

INLINE void multiply(floats *sums, WEIGHTS weights, int row, int rows, int cols, INPUTS, int first, int count) {
    const uint *x = (const uint *)x_floats + 16 * first;
    int whole = ROW_WORDS / RUN * RUN;
#pragma nounroll
    for (int v = 0; v < VECTORS; v++, sums++) {
        CURSOR at = first_step(row_within(row + v * VECTOR, rows));
        for (int t = 0; t < count; t += TOGETHER) EACH_OF(i, TOGETHER, sums[(t + i) * VECTORS] = 0.0f)
#pragma nounroll
        for (uint done = 0; done < whole; done += RUN) multiply_run(sums, at, done, RUN, x, count);
        if (ROW_WORDS % RUN) multiply_run(sums, at, whole, ROW_WORDS % RUN, x, count);
    }
}
