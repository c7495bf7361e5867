// VECTOR rows times the first `count` of TOKENS tokens, over every SLICES-th step from `slice` on.
// TOGETHER tokens are worked on at once, so sums past `count` may be computed; nobody reads them.
// A GPU's tile takes a whole step, and has ON_CHIP vectors of local memory; a CPU's takes a block.

#define LIVE (TOGETHER == TOKENS ? TOKENS : count)

INLINE void multiply(floats *sums, WEIGHTS weights, int row, int slice, int cols, INPUTS, int token, int count,
                     local uint4 *on_chip) {
    for (int t = 0; t < LIVE; t += TOGETHER) {
#pragma unroll
        for (int i = 0; i < TOGETHER; i++) sums[t + i] = 0.0f;
    }
    CURSOR at = first_step(row) + slice * NEXT_STEP;
#if FLOAT_BITS
    global const float *x = x_floats + token * x_stride + slice * STEP;
#pragma nounroll
    for (int step = slice; step < STEPS; step += SLICES, at += SLICES * NEXT_STEP, x += SLICES * STEP) {
        FETCH_AHEAD(at, WORDS);
        floats w[STEP];
#ifdef ON_CHIP  // 4 weights at a time, against one load of each token's inputs
#define MULTIPLY_TOKEN_FOUR(t) { \
    float4 four = *(global const float4 *)(x + t * x_stride + j); \
    sums[t] = MAD(w[1], (floats)four.y, MAD(w[0], (floats)four.x, sums[t])); \
    sums[t] = MAD(w[3], (floats)four.w, MAD(w[2], (floats)four.z, sums[t])); \
}
        EACH(upper, 2) {
            int j = 4 * upper;
            EACH(i, 4) w[i] = weight(weights, at, j + i);
            TIMES(TOKENS, MULTIPLY_TOKEN_FOUR)
        }
#else
#pragma unroll
        for (int j = 0; j < STEP; j++) w[j] = weight(weights, at, j);
        for (int t = 0; t < LIVE; t += TOGETHER) {
#pragma unroll
            for (int j = 0; j < STEP; j++) {
#pragma unroll
                for (int i = 0; i < TOGETHER; i++) sums[t + i] = MAD(w[j], (floats)x[(t + i) * x_stride + j], sums[t + i]);
            }
        }
#endif
    }
#else
    Q8_CURSOR x = seek_q8(x_q8, (slice * BLOCKS * Q8_TOKENS + token) * 3);
#pragma nounroll
    for (int step = slice; step < STEPS; step += SLICES) {
#ifdef ON_CHIP
        multiply_step(sums, weights, at, x_q8, &x, cols, count, on_chip);
        x += (SLICES - 1) * BLOCKS * Q8_TOKENS * 3;
#else
        UNROLLED(UNROLL)
        for (int block = 0; block < BLOCKS; block++) multiply_block(sums, weights, at, block, x + block * Q8_TOKENS * 3, count);
        x += SLICES * BLOCKS * Q8_TOKENS * 3;
#endif
        at += SLICES * NEXT_STEP;
    }
#endif
}
