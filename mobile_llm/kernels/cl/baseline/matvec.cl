// One token times one row of a matrix of any type, in floats.
{% set layout = TYPE.layout %}

KERNEL void NAME(global const float *x, int cols, int x_stride, RESULT, int column,
                 global const uint *weights, int rows, global const float *bias, float scale, float cap, int has_bias) {
    const int row = get_global_id(0), token = get_global_id(1);
    if (row >= rows) return;
    const int first_word = row / TILE * {{ TYPE.row_words("cols") }} * TILE + row % TILE;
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
    out[token * out_stride + column + row] = sum;
}
