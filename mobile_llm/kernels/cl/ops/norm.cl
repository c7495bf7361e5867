// The work between two matrix products, on one run of SIZE values of one token. Each stage is optional:
//     BRANCH_NORM   y = norm(y) * y_weight
//     ADD           x = (x + y * y_scale) * scale, kept in `stream`
//     NORM          x = norm(x) * weight; if CENTRED, x = norm(x - mean(x)) * weight + bias
// and x goes out in FORMS. If HEAD, the tokens are those that the head takes.
{% from "results.cl" import emit, zero_past with context %}

{# Declares the sum of all the lanes' vectors. #}
{% macro group_sum(name, terms) %}
sync();
shared[lane] = sum_of({{ terms }});
sync();
float {{ name }} = 0.0f;
for (int i = 0; i < LANES; i++) {{ name }} += shared[i];
{% endmacro %}

KERNEL void norm(GROUP_IDS global const int *step, global const float *x, int x_at, int x_stride,
                 global const float *y, int y_at, int y_stride, global const float *y_weight, float y_eps,
                 float y_scale, float scale, global float *stream, int stream_stride,
                 global const float *weight, global const float *bias, float eps, RESULT) {
    local float shared[LANES];
    const int token = group_y, column = group_x * SIZE;
    x += x_at + {{ "token_entry(token, OUTPUT_TOKEN)" if HEAD else "token" }} * x_stride + column;
    {% if ADD %}
    y += y_at + token * y_stride + column;
    stream += token * stream_stride + column;
    {% endif %}

    {% if BRANCH_NORM %}
    floats y_squares = 0.0f;
    for (int i = lane * VECTOR; i < SIZE; i += LANES * VECTOR) {
        floats branch = load_floats(y + i);
        {{ zero_past("branch", "i", SIZE) }}
        y_squares = MAD(branch, branch, y_squares);
    }
    {{ group_sum("y_sum", "y_squares") }}
    y_scale *= 1.0f / root(y_sum / SIZE + y_eps) + (y_sum - y_sum);  // an overflow must not pass as 0
    {% endif %}

    {% if ADD or NORM %}
    floats terms = 0.0f;
    for (int i = lane * VECTOR; i < SIZE; i += LANES * VECTOR) {
        floats value = load_floats(x + i);
        {% if ADD %}
        value = MAD(load_floats(y + i){{ " * load_floats(y_weight + i)" if BRANCH_NORM }}, (floats)y_scale, value) * scale;
        {{ "store_some(value, stream + i, SIZE - i)" if SIZE % VECTOR else "store_floats(value, stream + i)" }};
        {% endif %}
        {{ zero_past("value", "i", SIZE) }}
        terms = {{ "terms + value" if CENTRED else "MAD(value, value, terms)" }};
    }
    {% endif %}
    {% if ADD %}
    x = stream;
    sync_global();
    {% endif %}

    {% if CENTRED %}
    // The variance takes a second pass: a difference of two means would cancel when the mean is large.
    {{ group_sum("mean", "terms") }}
    mean /= SIZE, terms = 0.0f;
    for (int i = lane * VECTOR; i < SIZE; i += LANES * VECTOR) {
        floats deviation = load_floats(x + i) - mean;
        {{ zero_past("deviation", "i", SIZE) }}
        terms = MAD(deviation, deviation, terms);
    }
    {% endif %}
    {% if NORM %}
    {{ group_sum("squares", "terms") }}
    const float factor = 1.0f / root(squares / SIZE + eps) + (squares - squares);
    {% endif %}

    {% if FORMS %}
    for (int block = lane * 32; block < SIZE; block += LANES * 32) {
        floats values[{{ 32 // VECTOR }}];
        {% for v in range(32 // VECTOR) %}
        {% set i = "block + %d" % (v * VECTOR) %}
        {% if CENTRED %}
        values[{{ v }}] = MAD((load_floats(x + {{ i }}) - mean) * factor, load_floats(weight + {{ i }}), load_floats(bias + {{ i }}));
        {% else %}
        values[{{ v }}] = load_floats(x + {{ i }}){{ " * factor * load_floats(weight + %s)" % i if NORM }};
        {% endif %}
        {{ zero_past("values[%d]" % v, i, SIZE) }}
        {% endfor %}
        {{ emit(FORMS, "values", "token", "column + block", "SIZE - block" if SIZE % 32 else 32) }}
    }
    {% endif %}
}
