// Decode on F32, F16 and BF16 weights. A step of VECTOR rows is converted, then meets all the tokens, TOGETHER at a time.

INLINE void multiply(floats *sums, WEIGHTS weights, int row, int rows, int cols, INPUTS, int first, int count) {
#pragma nounroll
    for (int v = 0; v < VECTORS; v++, sums++) {
        for (int t = 0; t < count; t += TOGETHER) EACH_OF(i, TOGETHER, sums[(t + i) * VECTORS] = 0.0f)
        CURSOR at = first_step(row_within(row + v * VECTOR, rows));
        const float *x = x_floats + first * x_stride;
#pragma nounroll
        for (int step = 0; step < STEPS; step++, at += NEXT_STEP, x += STEP) {
            FETCH_AHEAD(at, WORDS);
            floats w[STEP];
            EACH_OF(j, STEP, w[j] = weight(weights, at, j))
            for (int t = 0; t < count; t += TOGETHER) {
                floats own[TOGETHER];
                EACH_OF(i, TOGETHER, own[i] = sums[(t + i) * VECTORS])
                EACH_OF(j, STEP, EACH_OF(i, TOGETHER, own[i] = MAD(w[j], (floats)x[(t + i) * x_stride + j], own[i])))
                EACH_OF(i, TOGETHER, sums[(t + i) * VECTORS] = own[i])
            }
        }
    }
}
