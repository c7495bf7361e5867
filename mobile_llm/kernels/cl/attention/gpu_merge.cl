// Merges the KV splits that decode attention left for one token. A group takes 32 values of one head, and its lanes,
// [slice][vector], take turns at the splits.
{% from "results.cl" import emit with context %}
{% from "attention/gpu_softmax.cl" import power_of_two %}
{% set BLOCKS = -(-HEAD_SIZE // 32) %}
{% set SLICES = [1, LANES // 8] | max %}

KERNEL void attention_merge(global const int *step, global const float *partial, int behind, int splits, int heads, RESULT) {
    local floats sums[SLICES * 8];
    local float maxima[SLICES], denominators[SLICES];
    const int position = token_entry(group_y, TOKEN_POSITION), head = group_x / BLOCKS, column = group_x % BLOCKS * 32;
    const int first = MAX(0, position - behind) / CHUNK, used = MIN(position / CHUNK - first + 1, splits);
    const int first_split = first % splits, slices = MIN(SLICES, used);
    partial += (group_y * splits * heads + head) * PARTIAL;
    for (int unit = lane; unit < slices * 8; unit += LANES) {
        float maximum = NO_SCORE, denominator = 0.0f;
        floats sum = 0.0f;
        #pragma unroll 4
        for (int i = first_split + (unit >> 3); i < first_split + used; i += SLICES) {
            global const float *result = partial + (i < splits ? i : i - splits) * heads * PARTIAL;
            const float own = result[PADDED], higher = fmax(maximum, own), fall = maximum - higher, below = own - higher;
            const float rescale = {{ power_of_two("fall") }}, weight = {{ power_of_two("below") }};
            denominator = denominator * rescale + result[PADDED + 1] * weight;
            sum = MAD(((global const floats *)(result + column))[unit & 7], (floats)weight, sum * rescale);
            maximum = higher;
        }
        sums[unit] = sum;
        if ((unit & 7) == 0) maxima[unit >> 3] = maximum, denominators[unit >> 3] = denominator;
    }
    sync();
    for (int v = lane; v < 8; v += LANES) {
        float maximum = NO_SCORE, denominator = 0.0f;
        floats sum = 0.0f;
        for (int slice = 0; slice < slices; slice++) maximum = fmax(maximum, maxima[slice]);
        for (int slice = 0; slice < slices; slice++) {
            const float below = maxima[slice] - maximum, weight = {{ power_of_two("below") }};
            denominator += weight * denominators[slice];
            sum = MAD(sums[slice * 8 + v], (floats)weight, sum);
        }
        sums[v] = sum * (1.0f / denominator);
    }
    sync();
    if (lane == 0) {
        floats values[8];
        {% for v in range(8) %}
        values[{{ v }}] = sums[{{ v }}];
        {% endfor %}
        {{ emit(FORMS, "values", "group_y", "head * HEAD_SIZE + column", "MIN(HEAD_SIZE - column, 32)" if HEAD_SIZE % 32 else 32) }}
    }
}
