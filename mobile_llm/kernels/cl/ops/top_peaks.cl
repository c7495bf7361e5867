// First half of finding the highest logits. They are seen as [line][TOP_BINS]; a group finds the largest of each bin in
// its `lines` lines. Anything not finite counts as 3e38, which tells the host.

KERNEL void top_peaks(GROUP_IDS global const float *logits, int stride, int rows, int lines, global floats *peaks) {
    logits += group_y * stride;
    peaks += (group_y * TOP_PARTS + group_x) * (TOP_BINS / VECTOR);
    int start = group_x * lines * TOP_BINS, end = MIN(rows, start + lines * TOP_BINS);
    for (int bin = lane * VECTOR; bin < TOP_BINS; bin += LANES * VECTOR) {
        floats peak = LOWEST;
        for (int i = start + bin; i < end; i += TOP_BINS) {
            floats value = load_floats(logits + i);
            value = finite_or(value, 3e38f);
            peak = max_floats(peak, first_of(end - i, value, LOWEST));
        }
        peaks[bin / VECTOR] = peak;
    }
}
