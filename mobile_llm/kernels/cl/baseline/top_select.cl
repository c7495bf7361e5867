// ops/top_select.cl, by one lane. The bar is the TOP_CANDIDATES-th highest peak of any part and bin; it is found a bit
// at a time, among integers that have the order of the floats.

KERNEL void top_select(global const float *logits, int stride, int rows, int lines, global const float *peaks,
                       global int *found, int piece, int pieces, int first_row) {
    if (get_local_id(0)) return;
    const int output = get_group_id(1), cells = output * TOP_PARTS * TOP_BINS, slots = (output * pieces + piece) * TOP_SLOTS * 2;
    uint rank = 0;
    float bar = LOWEST, top = LOWEST;
    for (uint bit = 1u << 31; bit; bit >>= 1) {
        const float tried = as_float((rank | bit) >> 31 ? (rank | bit) & 0x7FFFFFFFu : ~(rank | bit));
        int reached = 0;
        for (int cell = 0; cell < TOP_PARTS * TOP_BINS; cell++) reached += peaks[cells + cell] >= tried;
        if (reached >= TOP_CANDIDATES) rank |= bit, bar = tried;
    }
    for (int cell = 0; cell < TOP_PARTS * TOP_BINS; cell++) top = fmax(top, peaks[cells + cell]);
    int count = 0;
    for (int cell = 0; cell < TOP_PARTS * TOP_BINS; cell++) {
        for (int line = 0; line < lines && peaks[cells + cell] >= bar; line++) {
            const int row = (cell / TOP_BINS * lines + line) * TOP_BINS + cell % TOP_BINS;
            if (row >= rows || logits[output * stride + row] < bar) continue;
            if (logits[output * stride + row] == top) found[slots + TOP_BEST] = first_row + row;
            if (++count >= TOP_SLOTS - 1) continue;
            found[slots + 2 * count] = first_row + row;
            found[slots + 2 * count + 1] = as_int(logits[output * stride + row]);
        }
    }
    found[slots] = count;
    found[slots + 1] = as_int(top);
}
