// attention_join.cl for the many KV splits of decode: a group takes 32 values of one head, and its lanes,
// [slice][vector], take turns at the KV splits.

#define BLOCKS CEIL_DIV(HEAD_SIZE, 32)
#define SLICES MAX(1, LANES / PER_BLOCK)

KERNEL void attention_merge(global const int *step, global const float *partial, int window, int split_size, int splits,
                            int heads, RESULT) {
    local floats sums[SLICES * PER_BLOCK];
    local float maxima[SLICES], denominators[SLICES];
    int position = token_entry(group_y, TOKEN_POSITION), head = group_x / BLOCKS, column = group_x % BLOCKS * 32;
    int used = position / split_size - MAX(0, position - window + 1) / split_size + 1, slices = MIN(SLICES, used);
    partial += (group_y * splits * heads + head) * PARTIAL;
    for (uint unit = lane; unit < slices * PER_BLOCK; unit += LANES) {
        int slice = unit / PER_BLOCK;
        float maximum = LOWEST, denominator = 0.0f;
        floats sum = 0.0f;
        UNROLLED(4)
        for (int split = slice; split < used; split += SLICES) maximum = fmax(maximum, partial[split * heads * PARTIAL + PADDED]);
        UNROLLED(4)
        for (int split = slice; split < used; split += SLICES) {
            global const float *result = partial + split * heads * PARTIAL;
            floats weight = exponential((floats)(result[PADDED] - maximum));
            denominator += weight.x * result[PADDED + 1];
            sum = MAD(*(global const floats *)(result + column + unit % PER_BLOCK * VECTOR), weight, sum);
        }
        sums[unit] = sum;
        if (unit % PER_BLOCK == 0) maxima[slice] = maximum, denominators[slice] = denominator;
    }
    sync();
    for (int v = lane; v < PER_BLOCK; v += LANES) {
        float maximum = LOWEST, denominator = 0.0f;
        floats sum = 0.0f;
        for (int slice = 0; slice < slices; slice++) maximum = fmax(maximum, maxima[slice]);
        for (int slice = 0; slice < slices; slice++) {
            floats weight = exponential((floats)(maxima[slice] - maximum));
            denominator += weight.x * denominators[slice];
            sum = MAD(sums[slice * PER_BLOCK + v], weight, sum);
        }
        sums[v] = sum * (1.0f / denominator);
    }
    sync();
    if (lane == 0) {
        floats values[PER_BLOCK];
        EACH(v, PER_BLOCK) values[v] = sums[v];
        emit(FORMS, values, group_y, head * HEAD_SIZE + column, HEAD_SIZE % 32 ? MIN(HEAD_SIZE - column, 32) : 32);
    }
}
