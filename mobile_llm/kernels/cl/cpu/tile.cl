// One block of VECTOR rows is unpacked into registers, then meets all the tokens, TOGETHER at a time.

#define LARGEST_QUANT (SIGNED ? 128 : ((1 << (LOW_BITS + HIGH_BITS)) - 1) << LOWEST_BIT)

// Requests for the lines to come are spread evenly over the 8 * BLOCKS parts of a step. Zen 5 acts as if it dropped
// those that find its queue full, and amid arithmetic each lost line costs a whole trip to memory; so x86 asks twice.
INLINE void fetch_share(CURSOR at, int part) {
    int lines = CEIL_DIV(WORDS * VECTOR * 4, 64);
#pragma unroll
    for (int i = 0; i < CEIL_DIV(lines, 8 * BLOCKS); i++) {
        int line = part * lines / (8 * BLOCKS) + i;
        if (line >= (part + 1) * lines / (8 * BLOCKS)) continue;
#ifdef __x86_64__
        stream_line(at, 4096 + 64 * line), stream_line(at, 8192 + 64 * line);
#else
        stream_line(at, AHEAD + 64 * line);
#endif
    }
}

INLINE void multiply_block(floats *sums, WEIGHTS weights, CURSOR at, int block, const uint4 *x, int count) {
    words q[8];
#pragma unroll
    for (int j = 0; j < 8; j++) {
        fetch_share(at, block * 8 + j);
        q[j] = quants(weights, at, block, j);
    }
    floats scales[GROUPS], minima[GROUPS];
    block_scales(scales, minima, weights, at, block);
#pragma nounroll
    for (int t = 0; t < (TOKENS == 1 ? 1 : count); t += TOGETHER, x += 3 * TOGETHER) {
        ints products[TOGETHER][GROUPS];
#pragma unroll
        for (int g = 0; g < GROUPS; g++) {
            ints part[TOGETHER];
#pragma unroll
            for (int i = 0; i < TOGETHER; i++) part[i] = -OFFSET * group_sum(x[3 * i + 2], g);
            dot_tokens(part, TOGETHER, q + g * 4, 8 / GROUPS, (const uint *)x + g * 4, LARGEST_QUANT);
#pragma unroll
            for (int i = 0; i < TOGETHER; i++) products[i][g] = part[i];
        }
#pragma unroll
        for (int i = 0; i < TOGETHER; i++) sums[t + i] = add_block(sums[t + i], products[i], scales, minima, x[3 * i + 2]);
    }
#ifdef SETTLES
    if (TOKENS == 1) sums[0] = settled(sums[0]);
#endif
}
