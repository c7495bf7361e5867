// ops/embed.cl, with each of a token's values chosen by itself.
{% set layout = TYPE.layout %}

KERNEL void embed(global const int *step, global const uint *weights, int first_row, int rows, float scale,
                  global const float *given, global float *out, int out_stride) {
    const int token = get_group_id(1), id = token_entry(token, TOKEN_ID), row = id - first_row;
    for (uint i = get_local_id(0); i < COLS; i += LANES) {
        if (id < 0) out[token * out_stride + i] = given[token * out_stride + i];
        if (row < 0 || row >= rows) continue;
        const int at = (row / TILE * {{ layout.row_bytes(COLS) // 4 }} + i / {{ layout.step }} * {{ layout.words }}) * TILE + row % TILE;
        const uint j = i % {{ layout.step }} / 4;
        {% for k in range(4) %}
        if (i % 4 == {{ k }}) out[token * out_stride + i] = {{ TYPE.weight(Variable("j"), k, "weights[at + {} * TILE]".format) }} * scale;
        {% endfor %}
    }
}
