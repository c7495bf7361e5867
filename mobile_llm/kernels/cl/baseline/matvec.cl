// One token times one row of a matrix of any type, in floats. If ROUTED, a tile names the token and the expert.
{% set layout = TYPE.layout %}

KERNEL void NAME(global const float *x, int cols, int x_stride, RESULT, int column,
                 global const uint *weights, int rows, global const float *bias, float scale, float cap, int has_bias
                 {{- ", global const int *tiles, int source_word, int first_slot, int end_slot, int slot_rows" if ROUTED }}) {
    const int row = get_global_id(0);
    {% if ROUTED %}
    global const int *tile = tiles + get_global_id(1) * TILE_WORDS;
    if (tile[TILE_ROWS] == 0 || tile[TILE_SLOT] < first_slot || tile[TILE_SLOT] >= end_slot) return;
    const int token = tile[source_word], result_token = tile[TILE_FIRST], stored_row = (tile[TILE_SLOT] - first_slot) * slot_rows + row;
    {% else %}
    const int token = get_global_id(1), result_token = token, stored_row = row;
    {% endif %}
    if (row >= rows) return;
    const int first_word = stored_row / TILE * {{ TYPE.row_words("cols") }} * TILE + stored_row % TILE;
    float sum = 0.0f;
    for (uint four = 0; 4 * four < cols; four++) {
        const int at = first_word + four / {{ layout.step // 4 }} * {{ layout.words }} * TILE, input = token * x_stride + 4 * four;
        const uint j = four % {{ layout.step // 4 }};
        float part = 0.0f;
        {% for k in range(4) %}
        if (4 * four + {{ k }} < cols) part += x[input + {{ k }}] * {{ TYPE.weight(Variable("j"), k, "weights[at + {} * TILE]".format) }};
        {% endfor %}
        sum += part;
    }
    sum *= scale;
    if (has_bias) sum += bias[column + row];
    if (cap != 0.0f) sum = softcap(sum, cap);
    out[result_token * out_stride + column + row] = sum;
}
