// Prefill on any GPU: int8 activations times widened weights, as gpu/spans.cl lays them out.
// A lane has 4 rows and TOKENS tokens, and a group's lanes are [TOKENS tokens][4 rows]. Both sides come straight from
// their buffers, one word of each row and token at a time.
{% import "gpu/spans.cl" as spans with context %}
{% set NEXT_W, NEXT_X = ROW_TILE // 4, TOKEN_TILE // 4 %}

KERNEL void matmul(global const uint4 *restrict wide, global const uint4 *restrict inputs, {{ spans.arguments() }}) {
    const int row = group_y * ROWS + (uint)lane % (ROWS / 4) * 4;
    const int token = group_x * {{ LANES // (ROWS // 4) * TOKENS }} + (uint)lane / (ROWS / 4) * TOKENS, count = step[STEP_TOKENS] - token;
    if (count <= 0 || row >= rows) return;
    global const uint4 *first = wide + ((uint)row / ROW_TILE * {{ spans.count("cols") }} * SPAN_ROWS * NEXT_W + (uint)row % ROW_TILE / 4), *w = first;
    global const uint4 *x = inputs + ((uint)token / TOKEN_TILE * {{ spans.count("cols") }} * SPAN_ROWS * NEXT_X + (uint)token % TOKEN_TILE / 4);
    int4 {% for t in range(TOKENS) %}sum{{ t }} = 0{{ ";" if loop.last else ", " }}{% endfor %}

    for (int left = cols; left > 0; left -= SPAN, w += (SPAN_ROWS - SPAN / 4) * NEXT_W, x += (SPAN_ROWS - SPAN / 4) * NEXT_X) {
        const float4 row_ratios = as_float4(w[RATIO_ROW * NEXT_W]);
        {% for four in range(TOKENS // 4) %}
        const float4 ratios{{ four }} = as_float4(x[RATIO_ROW * NEXT_X + {{ four }}]), offsets{{ four }} = as_float4(x[OFFSET_ROW * NEXT_X + {{ four }}]);
        {% for t in range(4) %}
        {{ spans.rescale("sum%d" % (4 * four + t), "row_ratios", "ratios%d.s%d" % (four, t), "offsets%d.s%d" % (four, t)) }}
        {% endfor %}
        {% endfor %}
        for (int columns = min(left, SPAN); columns > 0; columns -= {{ 4 * UNROLL }}, w += UNROLL * NEXT_W, x += UNROLL * NEXT_X) {
            {% for j in range(UNROLL) %}
            const uint4 w{{ j }} = w[{{ j * NEXT_W }}];
            {% for four in range(TOKENS // 4) %}
            const uint4 x{{ j }}_{{ four }} = x[{{ j * NEXT_X + four }}];
            {% for t in range(4) %}
            sum{{ 4 * four + t }} = dot_four_rows(w{{ j }}, x{{ j }}_{{ four }}.s{{ t }}, sum{{ 4 * four + t }});
            {% endfor %}
            {% endfor %}
            {% endfor %}
        }
    }
    {{ spans.finish("row", "first", ["sum"], range(TOKENS)) }}
}
