// ops/norm.cl, with no barrier: every lane works out the statistics of the whole run for itself.
{% set value = "((x[x_at + i] + y[y_at + i]%s * y_scale) * scale)" % (" * y_weight[i]" if BRANCH_NORM else "") if ADD else "x[x_at + i]" %}

KERNEL void norm(global const int *step, global const float *x, int x_at, int x_stride,
                 global const float *y, int y_at, int y_stride, global const float *y_weight, float y_eps,
                 float y_scale, float scale, global float *stream, int stream_stride,
                 global const float *weight, global const float *bias, float eps, RESULT) {
    const int token = get_group_id(1), column = get_group_id(0) * SIZE;
    x_at += {{ "token_entry(token, OUTPUT_TOKEN)" if HEAD else "token" }} * x_stride + column;
    y_at += token * y_stride + column;
    {% if BRANCH_NORM %}
    float y_squares = 0.0f;
    for (int i = 0; i < SIZE; i++) y_squares += y[y_at + i] * y[y_at + i];
    y_scale *= 1.0f / sqrt(y_squares / SIZE + y_eps) + (y_squares - y_squares);  // an overflow must not pass as 0
    {% endif %}
    float mean = 0.0f, squares = 0.0f;
    {% if CENTRED %}
    for (int i = 0; i < SIZE; i++) mean += {{ value }};
    mean /= SIZE;
    {% endif %}
    {% if NORM %}
    for (int i = 0; i < SIZE; i++) squares += ({{ value }} - mean) * ({{ value }} - mean);
    const float factor = 1.0f / sqrt(squares / SIZE + eps) + (squares - squares);
    {% endif %}
    for (int i = get_local_id(0); i < SIZE; i += LANES) {
        float value = {{ value }};
        {% if ADD %}
        stream[token * stream_stride + column + i] = value;
        {% endif %}
        {% if NORM %}
        value = (value - mean) * factor * weight[i]{{ " + bias[i]" if CENTRED }};
        {% endif %}
        {% if FORMS %}
        out[token * out_stride + column + i] = value;
        {% endif %}
    }
}
