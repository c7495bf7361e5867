// activation(gate), times x if GATED, for SIZE values of a token. Each gate serves RUN values.
// They pass through local memory to the lanes that emit 32 each.
{% from "results.cl" import emit, zero_past with context %}

KERNEL void gate(GROUP_IDS global const float *x, int x_at, int x_stride, global const float *gates, int gates_at,
                 int gates_stride, RESULT) {
    local floats staged[SIZE / VECTOR];
    const int start = group_x * SIZE, size = MIN(SIZE, CEIL_DIV(WIDTH, 32) * 32 - start);
    x += x_at + group_y * x_stride + start;
    gates += gates_at + group_y * gates_stride;
    for (int v = lane; v * VECTOR < size; v += LANES) {
        const int i = start + v * VECTOR;
        floats value = {{ "load_floats(gates + i)" if RUN == 1 else "gates[MIN(i, WIDTH - 1) / RUN]" }};
        {% if RUN > 1 and RUN % VECTOR %}
        for (int gate = i / RUN + 1; gate * RUN < MIN(i + VECTOR, WIDTH); gate++) value = first_of(gate * RUN - i, value, gates[gate]);
        {% endif %}
        value = activate(value, ACTIVATION){{ " * load_floats(x + v * VECTOR)" if GATED }};
        {{ zero_past("value", "i", WIDTH) }}
        staged[v] = value;
    }
    sync();
    for (int block = lane; block * 32 < size; block += LANES) {
        floats values[{{ 32 // VECTOR }}];
        {% for v in range(32 // VECTOR) %}
        values[{{ v }}] = staged[block * {{ 32 // VECTOR }} + {{ v }}];
        {% endfor %}
        {{ emit(FORMS, "values", "group_y", "start + block * 32", "WIDTH - start - block * 32" if WIDTH % 32 else 32) }}
    }
}
