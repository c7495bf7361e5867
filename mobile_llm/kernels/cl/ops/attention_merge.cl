// attention_join.cl for the many spans of decode: a group takes 32 values of one head, and its lanes,
// [slice][vector], take turns at the spans.

#define BLOCKS CEIL_DIV(HEAD_SIZE, 32)
#define SLICES GREATER(1, LANES / PER_BLOCK)

KERNEL void attention_merge(global const int *step, global const float *partial, int window, int span, int splits,
                            int heads, RESULT) {
    local floats sums[SLICES * PER_BLOCK];
    local float peaks[SLICES], totals[SLICES];
    int position = step[POSITION] + group_y, head = group_x / BLOCKS, column = group_x % BLOCKS * 32;
    int used = position / span - GREATER(0, position - window + 1) / span + 1, slices = LESSER(SLICES, used);
    partial += (group_y * splits * heads + head) * PARTIAL;
    for (uint unit = lane; unit < slices * PER_BLOCK; unit += LANES) {
        int slice = unit / PER_BLOCK;
        float peak = LOWEST, total = 0.0f;
        floats sum = 0.0f;
        UNROLLED(4)
        for (int split = slice; split < used; split += SLICES) peak = fmax(peak, partial[split * heads * PARTIAL + PADDED]);
        UNROLLED(4)
        for (int split = slice; split < used; split += SLICES) {
            global const float *record = partial + split * heads * PARTIAL;
            floats weight = exponential((floats)(record[PADDED] - peak));
            total += weight.x * record[PADDED + 1];
            sum = MAD(*(global const floats *)(record + column + unit % PER_BLOCK * VECTOR), weight, sum);
        }
        sums[unit] = sum;
        if (unit % PER_BLOCK == 0) peaks[slice] = peak, totals[slice] = total;
    }
    sync();
    for (int v = lane; v < PER_BLOCK; v += LANES) {
        float peak = LOWEST, total = 0.0f;
        floats sum = 0.0f;
        for (int slice = 0; slice < slices; slice++) peak = fmax(peak, peaks[slice]);
        for (int slice = 0; slice < slices; slice++) {
            floats weight = exponential((floats)(peaks[slice] - peak));
            total += weight.x * totals[slice];
            sum = MAD(sums[slice * PER_BLOCK + v], weight, sum);
        }
        sums[v] = sum * (1.0f / total);
    }
    sync();
    if (lane == 0) {
        floats values[PER_BLOCK];
        EACH(v, PER_BLOCK) values[v] = sums[v];
        emit(FORMS, values, group_y, head * HEAD_SIZE + column, HEAD_SIZE % 32 ? LESSER(HEAD_SIZE - column, 32) : 32);
    }
}
