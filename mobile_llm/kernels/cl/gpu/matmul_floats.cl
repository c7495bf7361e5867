// Many tokens times a matrix of F32, F16 or BF16, on every family. A group takes 2^vector_bits vectors of rows; its lanes are
// [TOKENS tokens][VECTOR rows], and each goes along all the columns.
{% import "gpu/slices.cl" as slices with context %}
{% import "gpu/unpack.cl" as unpack with context %}
{% set type = TYPES[0] %}

KERNEL void NAME(global const float *restrict x, {{ slices.arguments() }}) {
    const int token = ((group_x * LANES + lane) >> vector_bits) * TOKENS, count = step[count_at] - token;
    const int row = ((group_y << vector_bits) + (lane & ((1 << vector_bits) - 1))) * VECTOR;
    if (count <= 0 || row >= rows0) return;
    floats {% for t in range(TOKENS) %}sum{{ t }} = 0.0f{{ ";" if loop.last else ", " }}{% endfor %}

    CURSOR at = {{ unpack.first_step(type, "weights0", "row") }};
    x += token * x_stride;
    for (int left = cols; left > 0; left -= 8, at += {{ type.layout.words * unpack.NEXT }}, x += 8) {
        {{ unpack.float_step(type, "weights0") }}
    }
    const floats added = {{ "load_floats(bias + column + row)" if BIAS else "0.0f" }};
    out += token * out_stride + column + row;
    {% for t in range(TOKENS) %}
    sum{{ t }} = sum{{ t }} * scale + added;
    if (count > {{ t }}) store_some(sum{{ t }}, out + {{ t }} * out_stride, rows0 - row);
    {% endfor %}
}
