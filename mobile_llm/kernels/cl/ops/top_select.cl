// Second half. At least TOP_CANDIDATES logits reach the TOP_CANDIDATES-th highest of the bins' peaks, and few more do; collect all that do.
// `found` is [output][piece of the head][TOP_SLOTS] pairs: (count, highest peak), then (token, logit) while there is room.

KERNEL void top_select(GROUP_IDS global const float *logits, int stride, int rows, int lines, global const float *peaks,
                       global int *found, int piece, int pieces, int first_row) {
    local floats bins[TOP_BINS / VECTOR];
    local float bars[LANES], tops[LANES];
    local int count;
    logits += group_y * stride, peaks += group_y * TOP_PARTS * TOP_BINS, found += (group_y * pieces + piece) * TOP_SLOTS * 2;
    for (int v = lane; v < TOP_BINS / VECTOR; v += LANES) {
        floats peak = LOWEST;
        for (int part = 0; part < TOP_PARTS; part++) peak = max_floats(peak, load_floats(peaks + part * TOP_BINS + v * VECTOR));
        bins[v] = peak;
    }
    if (lane == 0) count = 0;
    sync();
    float bar = LOWEST, top = LOWEST;
    for (int bin = lane; bin < TOP_BINS; bin += LANES) {
        float peak = ((local const float *)bins)[bin];
        top = MAX(top, peak);
        if (peak <= bar) continue;
        int reached = 0;
        for (int v = 0; v < TOP_BINS / VECTOR; v++) {
            const floats some = bins[v];
            reached += count_reaching(some, peak);
        }
        if (reached >= TOP_CANDIDATES) bar = peak;
    }
    bars[lane] = bar, tops[lane] = top;
    sync();
    for (int i = 0; i < LANES; i++) bar = MAX(bar, bars[i]), top = MAX(top, tops[i]);
    for (int cell = lane; cell < TOP_PARTS * TOP_BINS; cell += LANES) {
        if (peaks[cell] < bar) continue;
        int start = cell / TOP_BINS * lines * TOP_BINS, end = MIN(rows, start + lines * TOP_BINS);
        for (int i = start + cell % TOP_BINS; i < end; i += TOP_BINS) {
            if (logits[i] < bar) continue;
            int slot = 1 + take_ticket(&count);
            if (logits[i] == top) found[TOP_BEST] = first_row + i;
            if (slot < TOP_SLOTS - 1) found[2 * slot] = first_row + i, found[2 * slot + 1] = as_int(logits[i]);
        }
    }
    sync();
    if (lane == 0) found[0] = count, found[1] = as_int(top);
}
