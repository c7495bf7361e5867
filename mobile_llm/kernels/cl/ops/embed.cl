// Copies each token's row out of the head's packed matrix, if this piece of it has the row.
// A token whose embedding the host gives takes its row of `given`, which is laid out as `out`.

#define pick(values) sum_of(IOTA == row % VECTOR ? (values) : (floats)0.0f)

KERNEL void embed(GROUP_IDS global const int *step, WEIGHTS weights, int first_row, int rows, float scale,
                  global const float *given, global float *out, int out_stride) {
    int id = token_entry(group_y, TOKEN_ID), row = id - first_row;
    out += group_y * out_stride;
    if (id < 0) for (int i = lane; i < COLS; i += LANES) out[i] = given[group_y * out_stride + i];
    if (row < 0 || row >= rows) return;
#if FLOAT_BITS
    for (int i = lane; i < STEPS; i += LANES) {
        CURSOR at = first_step(row) + i * NEXT_STEP;
#pragma unroll
        for (int j = 0; j < STEP; j++) out[i * STEP + j] = pick(weight(weights, at, j)) * scale;
    }
#else
    for (int i = lane; i < COLS / 32; i += LANES) {
        CURSOR at = first_step(row) + i / BLOCKS * NEXT_STEP;
        floats scales[GROUPS], minima[GROUPS];
        block_scales(scales, minima, weights, at, i % BLOCKS);
        for (int j = 0; j < 8; j++) {
            float d = pick(j < 4 ? scales[0] : scales[GROUPS - 1]), m = pick(j < 4 ? minima[0] : minima[GROUPS - 1]);
            uint four = int_sum_of(as_ints(quants(weights, at, i % BLOCKS, j)) & (IOTA == row % VECTOR));
            if (SIGNED && !BIASED) four ^= 0x80808080u;
#pragma unroll
            for (int k = 0; k < 4; k++)
                out[i * 32 + j * 4 + k] = (d * (float)((int)(four >> 8 * k & 255u) - (SIGNED ? 128 : ZERO)) + m) * scale;
        }
    }
#endif
}
