// Merges all the KV splits of baseline/attention/attend.cl. A lane takes one value of one token.

KERNEL void attention_merge(global const float *partial, int splits, int heads, RESULT) {
    const int column = get_global_id(0), token = get_group_id(1);
    if (column >= heads * HEAD_SIZE) return;
    partial += (token * splits * heads + column / HEAD_SIZE) * PARTIAL;
    float maximum = NO_SCORE, denominator = 0.0f, sum = 0.0f;
    for (int split = 0; split < splits; split++) maximum = fmax(maximum, partial[split * heads * PARTIAL + PADDED]);
    for (int split = 0; split < splits; split++) {
        global const float *result = partial + split * heads * PARTIAL;
        const float weight = exp2(result[PADDED] - maximum);
        denominator += weight * result[PADDED + 1];
        sum += weight * result[column % HEAD_SIZE];
    }
    out[token * out_stride + column] = sum / denominator;
}
