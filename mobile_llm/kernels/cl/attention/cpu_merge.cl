// Merges the KV splits that decode attention left for one token. A group takes UNITS blocks of 32 values.
{% from "results.cl" import emit with context %}
{% include "attention/cpu_softmax.cl" %}
{% set BLOCKS = -(-HEAD_SIZE // 32) %}

KERNEL void attention_merge(GROUP_IDS global const int *step, global const float *partial, int behind, int splits, int heads, RESULT) {
    const int position = token_entry(group_y, TOKEN_POSITION), first = MAX(0, position - behind) / CHUNK;
    const int used = MIN(position / CHUNK - first + 1, splits);
    for (int unit = group_x * UNITS; unit < MIN(heads * BLOCKS, (group_x + 1) * UNITS); unit++) {
        const float *results = partial + (group_y * splits * heads + unit / BLOCKS) * PARTIAL;
        const int column = unit % BLOCKS * 32;
        float maximum = LOWEST, denominator = 0.0f;
        floats values[PER_BLOCK];
        EACH_OF(v, PER_BLOCK, values[v] = 0.0f)
        {% for pass in ("maximum", "sums") %}
        for (int i = 0, split = first % splits; i < used; i++, split = split + 1 < splits ? split + 1 : 0) {
            const float *result = results + split * heads * PARTIAL;
            {% if pass == "maximum" %}
            maximum = MAX(maximum, result[PADDED]);
            {% else %}
            const floats weight = power_of_two((floats)(result[PADDED] - maximum));
            denominator += weight.s0 * result[PADDED + 1];
            EACH_OF(v, PER_BLOCK, values[v] = MAD(load_floats(result + column + v * VECTOR), weight, values[v]))
            {% endif %}
        }
        {% endfor %}
        EACH_OF(v, PER_BLOCK, values[v] *= 1.0f / denominator)
        {{ emit(FORMS, "values", "group_y", "unit / BLOCKS * HEAD_SIZE + column", "MIN(HEAD_SIZE - column, 32)" if HEAD_SIZE % 32 else 32) }}
    }
}
