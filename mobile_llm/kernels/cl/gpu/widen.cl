// A slab of a quantised matrix as int8, under one scale for each SPAN columns of a row. gpu/spans.cl has the layouts.
// A group takes a tile of rows; its lanes are [slice of the spans][4 rows].
//
// Some weights are also written exactly, as halves: the columns that `wanted` marks, since an outlier meets them, and any
// block that is QUIET_RATIO times its row's usual size. Such a loud block would leave the rest of its span no precision,
// so its int8 are zeros, and its products are made here, in floats, and left in `out` for the matmul kernel to add to.
{% import "gpu/spans.cl" as layout with context %}
{% import "gpu/unpack.cl" as unpack with context %}
{% set type, VECTORS = TYPE, ROW_TILE // 4 %}

{# The loop along `span`, by so many blocks at a time. It has the `number` of the first, and the cursor `at` of its step. #}
{% macro along_span(blocks) %}
for (uint number = span * (SPAN / 32), end = min(number + SPAN / 32, (uint)cols / 32); number < end; number += {{ blocks }}) {
    CURSOR at = row_start + number / {{ type.blocks }} * {{ type.layout.words * unpack.NEXT }};
    {{ unpack.step_scales(type, "weights") }}
    {{ caller() }}
}
{% endmacro %}

{# Its body for each block of `span`, with a bound on the size of the block's weights in `peak`. #}
{% macro each_peak(unrolled) %}
{% set body = caller %}
{% call along_span(type.blocks if unrolled else 1) %}
{% for block in (range(type.blocks) if unrolled else [Variable("number") % type.blocks]) %}
{
    {% for g in range(type.groups) %}
    {{ unpack.scales(type, "weights", block, g) }}
    const float4 peak{{ g }} = {{ type.peak("scale%d" % g, "minimum%d" % g) }};
    {% endfor %}
    const float4 peak = {{ "peak0" if type.groups == 1 else "fmax(peak0, peak1)" }};
    {{ body() }}
}
{% endfor %}
{% endcall %}
{% endmacro %}

{# A word of 4 quants under its span's scale. #}
{% macro widened(q, ratio, start) -%}
{% if BYTE_FLOATS -%}
    as_uint((uchar4)({% for c in "xyzw" %}as_uchar4(MAD((float)as_uchar4({{ q }}).{{ c }}, {{ ratio }}, {{ start }})).y{{ ", " if not loop.last }}{% endfor %}))
{%- else %}
{% set product = "small_mad" if type.largest_quant < 128 else "word_mad" -%}
    (({{ product }}({{ q }} & 0x00FF00FFu, {{ ratio }}, {{ start }}) >> 8 & 0x00FF00FFu) | ({{ product }}({{ q }} >> 8 & 0x00FF00FFu, {{ ratio }}, {{ start }}) & 0xFF00FF00u)){{ " ^ 0x80808080u" if SIGNED_DOT }}
{%- endif %}
{%- endmacro %}

KERNEL void NAME(WEIGHTS weights, int first_row, int cols, global const uint *wanted, global uint4 *wide, global half *exact,
                 global const int *step, int rows, global const uint2 *outliers, global const float *x, int x_stride,
                 global float *out, int out_stride, int column) {
    local float4 roots[LANES], squares[LANES];
    local uint louds[LANES];
    {{ unpack.lookup_tables([type]) }}
    const uint slice = (uint)lane / VECTORS, vector = (uint)lane % VECTORS, spans = {{ layout.count("cols") }};
    const int row = first_row + group_x * ROW_TILE + 4 * vector;
    CURSOR row_start = {{ unpack.first_step(type, "weights", "row") }};
    wide += group_x * spans * (SPAN_ROWS * VECTORS);
    exact += group_x * cols * ROW_TILE;

    // The usual size of a row's blocks is taken from their square roots, which a few loud ones hardly move.
    float4 roots_sum = 0.0f, loudest = 0.0f;
    for (uint span = slice; span < spans; span += SLICES) {
        float4 most = 0.0f;
        {% call each_peak(unrolled=type.groups == 1 or not type.has_minimum) %}  // else Mali runs out of registers
        roots_sum += native_sqrt(peak), most = fmax(most, peak);
        {% endcall %}
        wide[(span * SPAN_ROWS + PEAK_ROW) * VECTORS + vector] = as_uint4(most);
        loudest = fmax(loudest, most);
    }
    roots[lane] = roots_sum;
    sync();
    const float4 mean = {{ layout.of_all_slices("roots", "vector", VECTORS) }} * (32.0f / cols), bar = QUIET_RATIO * mean * mean;

    // Each span's peak, but for its loud blocks. The loudest counts a little toward the unit, so that it fits a half.
    float4 square = loudest * loudest * (1.0f / SPAN) + (mean - mean);
    uint any_loud = 0;
    for (uint span = slice; span < spans; span += SLICES) {
        float4 most = as_float4(wide[(span * SPAN_ROWS + PEAK_ROW) * VECTORS + vector]), above = most - bar;
        uint loud = 0;
        if (largest_of(above) > 0.0f) {
            most = 0.0f;
            {% call each_peak(unrolled=false) %}
            above = peak - bar;
            if (largest_of(above) > 0.0f) loud |= 1u << number % (SPAN / 32);
            else most = fmax(most, peak);
            {% endcall %}
            wide[(span * SPAN_ROWS + PEAK_ROW) * VECTORS + vector] = as_uint4(most);
        }
        wide[(span * SPAN_ROWS + LOUD_ROW) * VECTORS + vector] = (uint4)loud;
        any_loud |= loud, square += most * most;
    }
    louds[lane] = any_loud, squares[lane] = square;
    sync_global();
    // All that is written is counted in this unit. A value less itself keeps a NaN or an infinity in sight.
    square = {{ layout.of_all_slices("squares", "vector", VECTORS) }};
    const float4 unit = {{ layout.least_scale("square") }} + (square - square), units = 1.0f / unit;
    if (slice == 0) {
        wide[UNIT_ROW * VECTORS + vector] = as_uint4(unit);
        wide[ANY_LOUD_ROW * VECTORS + vector] = (uint4){{ layout.of_all_slices("louds", "vector", VECTORS) }};
    }

    // The exact weights.
    for (uint span = slice; span < spans; span += SLICES) {
        uint loud = wide[(span * SPAN_ROWS + LOUD_ROW) * VECTORS + vector].x;
        for (uint number = span * (SPAN / 32), end = min(number + SPAN / 32, (uint)cols / 32); number < end; number++, loud >>= 1) {
            const uint columns = loud & 1 ? ~0u : *at_byte(uint, wanted, 4 * number), block = number % {{ type.blocks }};
            if (!columns) continue;
            CURSOR at = row_start + number / {{ type.blocks }} * {{ type.layout.words * unpack.NEXT }};
            CURSOR body = at + ({{ type.layout.header }} + block * {{ type.block_words }}) * {{ unpack.NEXT }};
            {{ unpack.step_scales(type, "weights") }}
            {% for g in range(type.groups) %}
            {{ unpack.scales(type, "weights", Variable("block"), g) }}
            {% endfor %}
            {% set own = ("{0}0" if type.groups == 1 else "(i < 16 ? {0}0 : {0}1)").format %}
            for (uint left = columns; left;) {
                const uint i = 31 - clz(left), j = i / 4, byte = i % 4;
                left ^= 1u << i;
                {% for index in type.quant_words_of(Variable("j")) %}
                const uint4 plane{{ loop.index0 }} = fetch(weights, body + {{ index * unpack.NEXT }});
                {% endfor %}
                const float4 levels = (float4)({% for r in "xyzw" %}{{ type.level(Variable("j"), Variable("byte"), ["plane0." ~ r, "plane1." ~ r]) }}{{ ", " if not loop.last }}{% endfor %});
                const float4 weight = (levels * {{ own("scale") }}{{ " + " ~ own("minimum") if type.has_minimum }}) * units;
                store_four_halves(weight, at_byte(half, exact, 8 * ((32 * number + i) * VECTORS + vector)));
            }
        }
    }
    sync_global();

    // For the loud blocks, the lanes share out the tokens. About one vector of rows in 200 has any.
    for (uint v = 0, left = rows - group_x * ROW_TILE; 4 * v < min(left, (uint)ROW_TILE); v++) {
        for (int token = lane; {{ layout.of_all_slices("louds", "v", VECTORS) }} && token < step[STEP_TOKENS]; token += LANES) {
            const float outlier_bar = as_float(outliers[token * {{ layout.list_size("cols") }} + 1].x);
            float4 value = 0.0f;
            for (uint span = 0; span < spans; span++) {
                uint loud = wide[(span * SPAN_ROWS + LOUD_ROW) * VECTORS + v].x;
                for (uint start = span * SPAN; loud; start += 32, loud >>= 1) {
                    for (uint i = start; i < start + 32 * (loud & 1); i++) {
                        const float input = x[token * x_stride + i];
                        if (fabs(input) <= outlier_bar) value += vloada_half4(i * VECTORS + v, exact) * input;
                    }
                }
            }
            store_some(value, out + (token * out_stride + column + group_x * ROW_TILE + 4 * v), (int)(left - 4 * v));
        }
    }

    // The int8.
    for (uint span = slice; span < spans; span += SLICES) {
        global uint4 *word = wide + (span * (SPAN_ROWS * VECTORS) + vector);
        const float4 units = 1.0f / as_float4(wide[UNIT_ROW * VECTORS + vector]);
        const float4 inverse = 1.0f / fmax(as_float4(word[PEAK_ROW * VECTORS]) * units * (1.0f / 127.0f), 1.0f), to_256ths = 256.0f * units * inverse;
        const float4 before = as_float4(wide[(((span ? span : spans) - 1) * SPAN_ROWS + PEAK_ROW) * VECTORS + vector]);
        word[RATIO_ROW * VECTORS] = as_uint4(fmax(before * units * (1.0f / 127.0f), 1.0f) * (span ? inverse : (float4)1.0f));
        uint loud = word[LOUD_ROW * VECTORS].x;
        {% call along_span(type.blocks) %}
        CURSOR body = at + {{ type.layout.header * unpack.NEXT }};
        for (uint block = 0; block < min(end - number, {{ type.blocks }}u); block++, loud >>= 1) {
            const float4 factor = loud & 1 ? (float4)0.0f : to_256ths;
            {% for j in range(0, 8, 2) %}
            {% set g = j * type.groups // 8 %}
            {% if loop.changed(g) %}
            {{ unpack.scales(type, "weights", Variable("block"), g) }}
            // quant * ratio + start is the new quant in 256ths, and a half more.
            {% if BYTE_FLOATS %}
            // Under 1.5 * 2^23, its whole part is a float's second byte.
            const float4 ratio{{ g }} = scale{{ g }} * factor;
            const float4 start{{ g }} = {{ "minimum%d * factor + " % g if type.has_minimum }}({{ "12583040.0f" if SIGNED_DOT else "12615808.0f" }} - ratio{{ g }} * {{ type.offset }}.0f);
            {% else %}
            // With 128 added it fits 16 bits, so one product of integers makes two.
            const uint4 ratio{{ g }} = as_uint4(MAD(scale{{ g }}, factor, (float4)12582912.0f)) - 0x4B400000u;
            const uint4 start{{ g }} = ({{ "as_uint4(MAD(minimum%d, factor, (float4)12582912.0f)) - 0x4B400000u + " % g if type.has_minimum }}0x8080u - ratio{{ g }} * {{ type.offset }}u) * 0x10001u;
            {% endif %}
            {% endif %}
            {{ unpack.quants(type, "weights", j, 2) }}
            {% for j in (j, j + 1) %}
            word[{{ j }} * VECTORS] = (uint4)({% for r in "xyzw" %}{{ widened("q%d%s" % (j, r), "ratio%d.%s" % (g, r), "start%d.%s" % (g, r)) }}{{ ", " if not loop.last }}{% endfor %});
            {% endfor %}
            {% endfor %}
            word += 8 * VECTORS, body += {{ type.block_words * unpack.NEXT }};
        }
        {% endcall %}
    }
}
