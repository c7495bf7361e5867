// ops/top_peaks.cl, one logit at a time.

KERNEL void top_peaks(global const float *logits, int stride, int rows, int lines, global float *peaks) {
    const int part = get_group_id(0), output = get_group_id(1);
    for (int bin = get_local_id(0); bin < TOP_BINS; bin += LANES) {
        float peak = LOWEST;
        for (int line = part * lines; line < (part + 1) * lines && line * TOP_BINS + bin < rows; line++) {
            const float logit = logits[output * stride + line * TOP_BINS + bin];
            peak = isfinite(logit) ? fmax(peak, logit) : 3e38f;
        }
        peaks[(output * TOP_PARTS + part) * TOP_BINS + bin] = peak;
    }
}
