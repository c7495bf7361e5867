// Prefill's activations as int8, under one scale for each SPAN columns of a token. A value above OUTLIER_RATIO times its
// token's mean size would leave the others no precision, so it is set apart, in a list, to meet its exact weights.
// gpu/spans.cl has the layouts. A group's lanes are [slice of the spans][token].
{% import "gpu/spans.cl" as spans with context %}
{% set TOKENS = LANES // SLICES %}

{# The loop over the lane's spans, each of which has its values from `from` to `end`, and its rows at `rows`. #}
{% macro each_span() %}
for (int span = slice; span * SPAN < cols; span += SLICES) {
    global const float4 *from = x + span * (SPAN / 4), *end = x + min(span * SPAN + SPAN, cols) / 4;
    global uint *rows = inputs + span * (SPAN_ROWS * TOKEN_TILE);
    {{ caller() }}
}
{% endmacro %}

{% macro without_outliers(four) -%}
    (float4)({% for c in "xyzw" %}fabs({{ four }}.{{ c }}) > bar ? 0.0f : {{ four }}.{{ c }}{{ ", " if not loop.last }}{% endfor %})
{%- endmacro %}

KERNEL void quantize_spans(global const int *step, global const float4 *restrict x, int x_stride, int cols,
                           global uint *inputs, global uint2 *outliers, global uint *wanted, global uint *next_wanted,
                           int mask_words) {
    local float sizes[LANES], squares[LANES];
    local int counts[LANES];
    const int slice = (uint)lane / TOKENS, own = (uint)lane % TOKENS, token = group_x * TOKENS + own;
    x += min(token, step[STEP_TOKENS] - 1) * x_stride / 4;
    inputs += (uint)token / TOKEN_TILE * {{ spans.count("cols") }} * (SPAN_ROWS * TOKEN_TILE) + (uint)token % TOKEN_TILE;
    const uint list = token * {{ spans.list_size("cols") }};
    for (int block = get_global_id(0); block < mask_words; block += get_global_size(0)) next_wanted[block] = 0;

    float4 size = 0.0f;
    {% call each_span() %}
    for (; from < end; from += 4) size += (fabs(from[0]) + fabs(from[1])) + (fabs(from[2]) + fabs(from[3]));
    {% endcall %}
    sizes[lane] = sum_of(size);
    sync();
    const float bar = {{ spans.of_all_slices("sizes", "own", TOKENS) }} * ((float)OUTLIER_RATIO / cols);

    float square = 0.0f;
    int count = 0;
    {% call each_span() %}
    float4 peaks = 0.0f;
    for (; from < end; from += 4) {
        {% for i in range(4) %}
        const float4 some{{ i }} = fabs(from[{{ i }}]);
        peaks = fmax(peaks, {{ without_outliers("some%d" % i) }});
        count += {% for c in "xyzw" %}(some{{ i }}.{{ c }} > bar){{ ";" if loop.last else " + " }}{% endfor %}

        {% endfor %}
    }
    const float peak = largest_of(peaks);
    rows[PEAK_ROW * TOKEN_TILE] = as_uint(peak);
    square += peak * peak;
    {% endcall %}
    squares[lane] = square, counts[lane] = count;
    sync_global();
    const float least = {{ spans.least_scale(spans.of_all_slices("squares", "own", TOKENS)) }};
    uint slot = list + LIST_HEADER{% for earlier in range(SLICES - 1) %} + (slice > {{ earlier }} ? counts[own + {{ earlier * TOKENS }}] : 0){% endfor %};

    {% call each_span() %}
    const float scale = fmax(as_float(rows[PEAK_ROW * TOKEN_TILE]) * (1.0f / 127.0f), least), inverse = 1.0f / scale;
    const float before = span ? as_float(rows[(PEAK_ROW - SPAN_ROWS) * TOKEN_TILE]) : 0.0f;
    rows[RATIO_ROW * TOKEN_TILE] = as_uint(fmax(before * (1.0f / 127.0f), least) * inverse);
    if (span * SPAN + SPAN >= cols) {
        // bar - bar keeps a NaN or an infinity in sight.
        outliers[list] = (uint2)(8 * (list + LIST_HEADER + {{ spans.of_all_slices("counts", "own", TOKENS) }}), as_uint(scale + (bar - bar)));
        outliers[list + 1] = (uint2)(as_uint(bar), 0);
    }
    uint total = 0;
    for (global uint *word = rows; from < end; from += 4, word += 4 * TOKEN_TILE) {
        {% for i in range(4) %}
        float4 some{{ i }} = from[{{ i }}];
        {% endfor %}
        uint apart = 0;
        {% for i in range(4) %}
        apart |= {% for c in "xyzw" %}(fabs(some{{ i }}.{{ c }}) > bar ? {{ 2 ** (4 * i + loop.index0) }}u : 0u){{ ";" if loop.last else " | " }}{% endfor %}

        some{{ i }} = {{ without_outliers("some%d" % i) }};
        // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
        const uint4 lifted{{ i }} = as_uint4(MAD(some{{ i }}, (float4)inverse, (float4)12582912.0f));
        word[{{ i }} * TOKEN_TILE] = pack_bytes(lifted{{ i }});
        {% if not SIGNED_DOT %}
        total += sum_of(lifted{{ i }}) - 4u * 0x4B400000u;
        {% endif %}
        {% endfor %}
        for (; apart; apart &= apart - 1) {
            const uint column = 4 * (uint)(from - x) + 31 - clz(apart & -apart);
            *at_byte(uint2, outliers, 8 * slot++) = (uint2)(2 * ROW_TILE * column, *at_byte(uint, x, 4 * column));
            atomic_or(at_byte(uint, wanted, column / 32 * 4), 1u << column % 32);
        }
    }
    rows[OFFSET_ROW * TOKEN_TILE] = as_uint(-128.0f * (float)(int)total);
    {% endcall %}
}
