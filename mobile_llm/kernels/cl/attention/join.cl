// Joins the KV splits that attention.cl left for one token. A lane takes 32 values of a head.

#define BLOCKS CEIL_DIV(HEAD_SIZE, 32)

KERNEL void attention_join(GROUP_IDS global const int *step, global const float *partial, int window, int split_size,
                           int splits, int heads, RESULT) {
    int position = token_entry(group_y, TOKEN_POSITION);
    int used = ONE_SPLIT ? 1 : position / split_size - MAX(0, position - window + 1) / split_size + 1;
    for (int unit = group_x * UNITS + lane; unit < MIN(heads * BLOCKS, (group_x + 1) * UNITS); unit += LANES) {
        global const float *result = partial + (group_y * splits * heads + unit / BLOCKS) * PARTIAL;
        int column = unit % BLOCKS * 32;
        float maximum = LOWEST, denominator = 0.0f;
        for (int split = 0; split < used; split++) maximum = MAX(maximum, result[split * heads * PARTIAL + PADDED]);
        floats values[PER_BLOCK];
#pragma unroll
        for (int v = 0; v < PER_BLOCK; v++) values[v] = 0.0f;
        for (int split = 0; split < used; split++, result += heads * PARTIAL) {
            floats weight = used == 1 ? (floats)1.0f : exponential((floats)(result[PADDED] - maximum));
            denominator += weight.s0 * result[PADDED + 1];
            EACH_OF(v, PER_BLOCK, values[v] = MAD(load_floats(result + column + v * VECTOR), weight, values[v]))
        }
#pragma unroll
        for (int v = 0; v < PER_BLOCK; v++) values[v] *= 1.0f / denominator;
        emit(FORMS, values, group_y, unit / BLOCKS * HEAD_SIZE + column, HEAD_SIZE % 32 ? MIN(HEAD_SIZE - column, 32) : 32);
    }
}
