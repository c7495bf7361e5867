// Clamps the values of a token. A lane takes 32 at a time. OpenCL has taken the name `clamp`.
{% from "results.cl" import emit, zero_past with context %}

KERNEL void bound(GROUP_IDS global const float *x, int x_at, int x_stride, float low, float high, RESULT) {
    x += x_at + group_y * x_stride;
    for (int column = lane * 32; column < WIDTH; column += LANES * 32) {
        floats values[{{ 32 // VECTOR }}];
        {% for v in range(32 // VECTOR) %}
        values[{{ v }}] = min_floats(max_floats(load_floats(x + column + {{ v * VECTOR }}), (floats)low), (floats)high);
        {{ zero_past("values[%d]" % v, "column + %d" % (v * VECTOR), WIDTH) }}
        {% endfor %}
        {{ emit(FORMS, "values", "group_y", "column", "WIDTH - column" if WIDTH % 32 else 32) }}
    }
}
