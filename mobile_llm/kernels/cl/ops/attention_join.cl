// Joins the spans that attention.cl left for one token. A lane takes 32 values of a head.

#define BLOCKS CEIL_DIV(HEAD_SIZE, 32)

KERNEL void attention_join(GROUP_IDS global const int *step, global const float *partial, int window, int span,
                           int splits, int heads, RESULT) {
    int position = step[POSITION] + group_y;
    int used = ONE_SPAN ? 1 : position / span - GREATER(0, position - window + 1) / span + 1;
    for (int unit = group_x * UNITS + lane; unit < LESSER(heads * BLOCKS, (group_x + 1) * UNITS); unit += LANES) {
        global const float *record = partial + (group_y * splits * heads + unit / BLOCKS) * PARTIAL;
        int column = unit % BLOCKS * 32;
        float peak = LOWEST, total = 0.0f;
        for (int split = 0; split < used; split++) peak = GREATER(peak, record[split * heads * PARTIAL + PADDED]);
        floats values[PER_BLOCK];
#pragma unroll
        for (int v = 0; v < PER_BLOCK; v++) values[v] = 0.0f;
        for (int split = 0; split < used; split++, record += heads * PARTIAL) {
            floats weight = used == 1 ? (floats)1.0f : exponential((floats)(record[PADDED] - peak));
            total += weight.s0 * record[PADDED + 1];
            EACH_OF(v, PER_BLOCK, values[v] = MAD(load_floats(record + column + v * VECTOR), weight, values[v]))
        }
#pragma unroll
        for (int v = 0; v < PER_BLOCK; v++) values[v] *= 1.0f / total;
        emit(FORMS, values, group_y, unit / BLOCKS * HEAD_SIZE + column, HEAD_SIZE % 32 ? LESSER(HEAD_SIZE - column, 32) : 32);
    }
}
