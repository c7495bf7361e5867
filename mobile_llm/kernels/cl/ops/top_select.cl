// Second half. At least WANTED logits reach the WANTED-th highest of the bins' peaks, and few more do; collect all that do.
// `found` is [output][piece of the head][SLOTS] pairs: (count, highest peak), then (token, logit) while there is room.

KERNEL void top_select(GROUP_IDS global const float *logits, int stride, int rows, int lines, global const float *peaks,
                       global int *found, int piece, int pieces, int first_row) {
    local floats bins[BINS / VECTOR];
    local float bars[LANES], tops[LANES];
    local int count;
    logits += group_y * stride, peaks += group_y * PARTS * BINS, found += (group_y * pieces + piece) * SLOTS * 2;
    for (int v = lane; v < BINS / VECTOR; v += LANES) {
        floats peak = LOWEST;
        for (int part = 0; part < PARTS; part++) peak = max_floats(peak, load_floats(peaks + part * BINS + v * VECTOR));
        bins[v] = peak;
    }
    if (lane == 0) count = 0;
    sync();
    float bar = LOWEST, top = LOWEST;
    for (int bin = lane; bin < BINS; bin += LANES) {
        float peak = ((local const float *)bins)[bin];
        top = GREATER(top, peak);
        if (peak <= bar) continue;
        ints reached = 0;
        for (int v = 0; v < BINS / VECTOR; v++) reached -= bins[v] >= peak;
        if (int_sum_of(reached) >= WANTED) bar = peak;
    }
    bars[lane] = bar, tops[lane] = top;
    sync();
    for (int i = 0; i < LANES; i++) bar = GREATER(bar, bars[i]), top = GREATER(top, tops[i]);
    for (int cell = lane; cell < PARTS * BINS; cell += LANES) {
        if (peaks[cell] < bar) continue;
        int start = cell / BINS * lines * BINS, end = LESSER(rows, start + lines * BINS);
        for (int i = start + cell % BINS; i < end; i += BINS) {
            if (logits[i] < bar) continue;
            int slot = 1 + take_ticket(&count);
            if (slot < SLOTS) found[2 * slot] = first_row + i, found[2 * slot + 1] = as_int(logits[i]);
        }
    }
    sync();
    if (lane == 0) found[0] = count, found[1] = as_int(top);
}
