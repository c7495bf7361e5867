// Prefill on Adreno: int8 activations times widened weights, as gpu/spans.cl lays them out.
//
// A lane has ROW_VECTORS times 4 rows, and TOKENS tokens. The lanes of a wave have the same tokens and neighbouring rows,
// so the two sides take different ways to them:
// - Weights come through the texture unit. It is slow beside the dot product, so each texel meets all the lane's tokens.
// - Activations are copied into local memory, a span at a time. That is on the chip, a whole wave reads one address of
//   it at once, and its loads need no address arithmetic.
{% import "gpu/spans.cl" as spans with context %}
{% set ROW_LANES = ROWS // (4 * ROW_VECTORS) %}
{% set TOKEN_LANES, NEXT_W, NEXT_X = LANES // ROW_LANES, ROW_TILE // 4, TOKENS // 4 %}
{% set STAGE, APART = SPAN_ROWS * NEXT_X, NEXT_W // ROW_VECTORS %}

KERNEL void matmul(INPUTS wide, INPUTS inputs, {{ spans.arguments() }}) {
    local uint4 stages[TOKEN_LANES * STAGE];
    const uint row_lane = (uint)lane % ROW_LANES, tile = group_x * TOKEN_LANES + (uint)lane / ROW_LANES, spans = {{ spans.count("cols") }};
    const int token = tile * TOKENS, count = step[STEP_TOKENS] - token;
    local uint4 *stage = stages + (uint)lane / ROW_LANES * STAGE;
    INPUT_CURSOR x = seek(inputs, tile * spans * STAGE + row_lane);
    // A lane's vectors of rows lie in one tile, APART from each other. Every lane must reach the barriers, so those
    // past the end repeat the last tile.
    const uint row_tile = group_y * (ROWS / ROW_TILE) + row_lane / APART;
    INPUT_CURSOR first = seek(wide, min(row_tile, (uint)(rows - 1) / ROW_TILE) * spans * (SPAN_ROWS * NEXT_W) + row_lane % APART);
    INPUT_CURSOR w = first;
    {% for v in range(ROW_VECTORS) %}
    int4 {% for t in range(TOKENS) %}sum{{ v }}_{{ t }} = 0{{ ";" if loop.last else ", " }}{% endfor %}

    {% endfor %}

    for (int left = cols; left > 0; left -= SPAN, x += STAGE) {
        sync();
        if (count > 0) {
            {% for i in range(0, STAGE, ROW_LANES) %}
            {{ "if (row_lane < %d) " % (STAGE - i) if i + ROW_LANES > STAGE }}stage[row_lane + {{ i }}] = fetch_inputs(inputs, x + {{ i }});
            {% endfor %}
        }
        sync();
        if (count <= 0) continue;

        {% for v in range(ROW_VECTORS) %}
        const float4 row_ratios{{ v }} = as_float4(fetch_inputs(wide, w + {{ RATIO_ROW * NEXT_W + v * APART }}));
        {% endfor %}
        {% for four in range(NEXT_X) %}
        const float4 ratios{{ four }} = as_float4(stage[RATIO_ROW * NEXT_X + {{ four }}]), offsets{{ four }} = as_float4(stage[OFFSET_ROW * NEXT_X + {{ four }}]);
        {% for t in range(4) %}
        {% for v in range(ROW_VECTORS) %}
        {{ spans.rescale("sum%d_%d" % (v, 4 * four + t), "row_ratios%d" % v, "ratios%d.s%d" % (four, t), "offsets%d.s%d" % (four, t)) }}
        {% endfor %}
        {% endfor %}
        {% endfor %}

        local const uint4 *at = stage;
        for (int columns = min(left, SPAN); columns > 0; columns -= 4 * UNROLL, at += UNROLL * NEXT_X, w += UNROLL * NEXT_W) {
            {% for j in range(UNROLL) %}
            {% for v in range(ROW_VECTORS) %}
            const uint4 w{{ v }}_{{ j }} = fetch_inputs(wide, w + {{ j * NEXT_W + v * APART }});
            {% endfor %}
            {% for four in range(NEXT_X) %}
            const uint4 x{{ j }}_{{ four }} = at[{{ j * NEXT_X + four }}];  // a copy: a local operand of the dot product can miscompile
            {% for t in range(4 * four, 4 * four + 4) %}
            {% for v in range(ROW_VECTORS) %}
            sum{{ v }}_{{ t }} = dot_four_rows(w{{ v }}_{{ j }}, x{{ j }}_{{ four }}.s{{ t % 4 }}, sum{{ v }}_{{ t }});
            {% endfor %}
            {% endfor %}
            {% endfor %}
            {% endfor %}
        }
        w += (SPAN_ROWS - SPAN / 4) * NEXT_W;
    }

    const int row = row_tile * ROW_TILE + 4 * (row_lane % APART);
    {{ spans.finish("row", "first", ["sum0_", "sum1_"][:ROW_VECTORS], range(TOKENS), APART) }}
}
