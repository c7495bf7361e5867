// One block of VECTOR rows times TOKENS tokens, all in registers. Each word is unpacked once and meets every token.

INLINE void multiply_block(floats *sums, WEIGHTS weights, CURSOR at, int block, global const uint4 *x, int count) {
    dots products[TOKENS][GROUPS];
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
#pragma unroll
        for (int g = 0; g < GROUPS; g++) products[t][g] = (dots)(-OFFSET * group_sum(x[3 * t + 2], g));
    }
#pragma unroll
    for (int j = 0; j < 8; j++) {
        words q = quants(weights, at, block, j);
#pragma unroll
        for (int t = 0; t < TOKENS; t++) {
            uint4 four = x[3 * t + j / 4];
            uint inputs = j % 4 == 0 ? four.x : j % 4 == 1 ? four.y : j % 4 == 2 ? four.z : four.w;
            products[t][j * GROUPS / 8] = dot_rows(q, inputs, products[t][j * GROUPS / 8]);
        }
    }
    floats scales[GROUPS], minima[GROUPS];
    block_scales(scales, minima, weights, at, block);
#pragma unroll
    for (int t = 0; t < TOKENS; t++) sums[t] = add_block(sums[t], products[t], scales, minima, x[3 * t + 2]);
}
