// Prefill on Mali: int8 activations times widened weights, as gpu/spans.cl lays them out.
//
// A lane has 4 rows and 8 tokens, whose 32 sums leave it half of its registers. Nothing is staged, since local memory is
// only cache. A load takes a cycle for each cache line that its warp touches, so the 16 lanes are a square: lane 4r + c
// has the rows from 4c on of a tile of 16, and the tokens from 4r on of two tiles of 16. A warp then reads three
// streams in step, one line of each for a word. Without a dot product, bytes become floats, and one tile of tokens fits.
//
// With MATRIX, arm_matrix_multiply does 4 words at once: lane 4r + c gives word c of a token and word r of a row, and
// gains the product of its own token and row over all 4. The sums have the same bits either way. Every lane of a warp
// must make that call, so lanes leave only by whole warps.
{% import "gpu/spans.cl" as spans with context %}
{% set ROW_WARPS, TILES = ROWS // 16, range(TOKENS // 4) %}

KERNEL void matmul(global const uint4 *restrict wide, global const uint4 *restrict inputs, {{ spans.arguments() }}) {
    const uint warp = (uint)lane / 16, r = (uint)lane / 4 % 4, c = (uint)lane % 4, tile_size = {{ spans.count("cols") }} * SPAN_ROWS * 4;
    const uint row_tile = group_y * ROW_WARPS + warp % ROW_WARPS, token_tile = {{ TOKENS // 4 }} * (group_x * {{ LANES // ROWS }} + warp / ROW_WARPS);
    if (16 * row_tile >= rows || 16 * token_tile >= step[STEP_TOKENS]) return;
    const uint first = row_tile * tile_size + c;
    global const uint4 *w = wide + first, *x0 = inputs + (token_tile * tile_size + r){{ ", *x1 = x0 + tile_size" if TOKENS == 8 }};
    int4 {% for t in range(TOKENS) %}sum{{ t }} = 0{{ ";" if loop.last else ", " }}{% endfor %}


    for (int left = cols; left > 0; left -= SPAN) {
        const float4 row_ratios = as_float4(w[4 * RATIO_ROW]);
        {% for half in TILES %}
        const float4 ratios{{ half }} = as_float4(x{{ half }}[4 * RATIO_ROW]);
        {% if not SIGNED_DOT %}
        const float4 offsets{{ half }} = as_float4(x{{ half }}[4 * OFFSET_ROW]);
        {% endif %}
        {% for t in range(4) %}
        {{ spans.rescale("sum%d" % (4 * half + t), "row_ratios", "ratios%d.s%d" % (half, t), "offsets%d.s%d" % (half, t)) }}
        {% endfor %}
        {% endfor %}

        for (int columns = min(left, SPAN); columns > 0; columns -= 4 * UNROLL, w += 4 * UNROLL{% for half in TILES %}, x{{ half }} += 4 * UNROLL{% endfor %}) {
            {% for j in range(0, UNROLL, 4 if MATRIX else 1) %}
            const uint4 w{{ j }} = w[{{ 4 * j }}{{ " + 4 * r" if MATRIX }}];
            {% for half in TILES %}
            const uint4 x{{ half }}_{{ j }} = x{{ half }}[{{ 4 * j }}{{ " + 4 * c" if MATRIX }}];
            {% for t in range(4) %}
            {% set sum, inputs = "sum%d" % (4 * half + t), "x%d_%d.s%d" % (half, j, t) %}
            {% if MATRIX %}
            {{ sum }} = (int4)({% for i in "xyzw" %}arm_matrix_multiply(as_char4({{ inputs }}), as_char4(w{{ j }}.{{ i }}), {{ sum }}.{{ i }}){{ ", " if not loop.last }}{% endfor %});
            {% else %}
            {{ sum }} = dot_four_rows(w{{ j }}, {{ inputs }}, {{ sum }});
            {% endif %}
            {% endfor %}
            {% endfor %}
            {% endfor %}
        }
        w += 4 * (SPAN_ROWS - SPAN / 4){% for half in TILES %}, x{{ half }} += 4 * (SPAN_ROWS - SPAN / 4){% endfor %};
    }

    const int row = 16 * row_tile + 4 * c, token = 16 * token_tile + 4 * r, count = step[STEP_TOKENS] - token;
    {{ spans.finish("row", "wide + first", ["sum"], [0, 1, 2, 3, 16, 17, 18, 19][:TOKENS]) }}
}
