// Copies each token's row out of the head's packed matrix, if this piece of it has the row.
// A token whose embedding the host gives takes its row of `given`, which is laid out as `out`.
{% set layout = TYPE.layout %}

KERNEL void embed(GROUP_IDS global const int *step, global const uint *weights, int first_row, int rows, float scale,
                  global const float *given, global float *out, int out_stride) {
    const int id = token_entry(group_y, TOKEN_ID), row = id - first_row;
    out += group_y * out_stride;
    if (id < 0) for (int i = lane; i < COLS; i += LANES) out[i] = given[group_y * out_stride + i];
    if (row < 0 || row >= rows) return;
    weights += row / TILE * {{ layout.row_bytes(COLS) // 4 }} * TILE + row % TILE;
    for (uint four = lane; four < CEIL_DIV(COLS, 4); four += LANES) {
        global const uint *at = weights + four / {{ layout.step // 4 }} * {{ layout.words }} * TILE;
        const uint j = four % {{ layout.step // 4 }};
        {% for k in range(4) %}
        out[4 * four + {{ k }}] = {{ TYPE.weight(Variable("j"), k, "at[{} * TILE]".format) }} * scale;
        {% endfor %}
    }
}
