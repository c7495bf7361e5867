// 1 to 16 tokens times matrices of F32, F16 or BF16, on every family. A step is 8 columns. Absent tokens are multiplied
// too, from whatever their rows of x hold, and nobody reads their sums.
{% import "gpu/slices.cl" as work with context %}
{% import "gpu/unpack.cl" as unpack with context %}

KERNEL void NAME(global const float *restrict x_floats, {{ work.arguments() }}) {
    {% call(type, weights) work.each_matrix() %}
    CURSOR at = {{ unpack.first_step(type, weights, "row") }} + slice * {{ type.layout.words * unpack.NEXT }};
    global const float *x = x_floats + token * x_stride + slice * 8;
    for (int left = cols - slice * 8; left > 0; left -= slices * 8) {
        {{ unpack.float_step(type, weights) }}
        at += slices * {{ type.layout.words * unpack.NEXT }}, x += slices * 8;
    }
    {% endcall %}
}
