// 2 rows against 8 tokens, in 64 registers: only the quants under one scale are unpacked at a time. Absent tokens are
// skipped one by one, and the branches keep the compiler from holding several tokens' products at once.

#if GROUPS == 1
#define MULTIPLY_TOKEN_GROUP(t) MULTIPLY_Q8(t, q8_part)
#else
#define MULTIPLY_TOKEN_GROUP(t) { \
    uint4 metadata = q8_part(t, 2); \
    ints products = dot_half(q, 0, q8_part(t, g), (ints)first_product(metadata, g)); \
    sums[t] = add_group(sums[t], to_floats(products) * scales[g], minima[g], metadata, g); \
}
#endif
#define MULTIPLY_TOKEN(t) if (t && count <= t) return; MULTIPLY_TOKEN_GROUP(t)

INLINE void multiply_group(STEP_ARGUMENTS, CURSOR body, int block, int i, int g) {
    words q[8];
    floats scales[GROUPS], minima[GROUPS];
    unpack_half(q, 0, weights, body, i, g, on_chip);
    if (GROUPS == 1) unpack_half(q, 4, weights, body, i, 1, on_chip);
    block_scales(scales, minima, weights, at, block);
    TIMES(TOKENS, MULTIPLY_TOKEN)
}

INLINE void multiply_step(STEP_ARGUMENTS) {
    EACH_BLOCK EACH_OF(g, GROUPS, multiply_group(sums, weights, at, x_q8, x, cols, count, on_chip, body, block, i, g))
}
