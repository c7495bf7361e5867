{# What quantize_spans.cl and widen.cl leave for a matmul kernel, and the part of that kernel that every family shares.

   inputs    uint [tile of TOKEN_TILE tokens][span][SPAN_ROWS][token]
   wide      uint [tile of ROW_TILE rows][span][SPAN_ROWS][row]
   exact     half [tile of ROW_TILE rows][column][row]
   outliers  uint2 [token]: (the byte at which they end, the last span's scale), (the bar that they pass, 0),
             then (the column's byte in a tile of `exact`, the value)

   The first SPAN / 4 rows of a span are words of 4 int8. kernels/gpu_products.py names the rest.

   A lane keeps one int32 sum for each row and token, along all the columns. Where a span begins, the sum is multiplied by
   the ratios of the old scales to the new, so it is always counted in the current ones. That takes no float sums, and
   so half the registers. #}

{% macro count(cols) %}(((uint){{ cols }} + SPAN - 1) / SPAN){% endmacro %}

{# At most one value in OUTLIER_RATIO can be above that many times the mean. #}
{% macro list_size(cols) %}(LIST_HEADER + 1 + (uint){{ cols }} / OUTLIER_RATIO){% endmacro %}

{# The floor under the scales of a row or a token, from the sum of its spans' squared peaks. Either vector is then at most
   45000 long in any of its scales, so by Cauchy and Schwarz no sum passes 45000^2, which is below 2^31. #}
{% macro least_scale(squares) %}fmax(sqrt({{ squares }} * SPAN) * (1.0f / 45000.0f), 1e-18f){% endmacro %}

{% macro of_all_slices(array, own, apart) -%}
    ({% for slice in range(SLICES) %}{{ array }}[{{ own }} + {{ slice * apart }}]{{ " + " if not loop.last }}{% endfor %})
{%- endmacro %}

{% macro arguments() -%}
    global const int *step, int cols, int rows, global const uint2 *restrict outliers, global const uint2 *restrict exact,
    global float *out, int out_stride, int column, global const float *bias, int has_bias, float scale
{%- endmacro %}

{# Takes a vector of sums into the next span. Unsigned weights have 128 added, which `offset` takes back beforehand. #}
{% macro rescale(sums, row_ratios, token_ratio, offset) %}
{
    const float4 moved = {{ "to_floats(%s) * %s * %s" % (sums, row_ratios, token_ratio) if SIGNED_DOT else
        "MAD(to_floats(%s) * %s, (float4)%s, (float4)%s)" % (sums, row_ratios, token_ratio, offset) }};
    {{ sums }} = to_ints(moved);
}
{% endmacro %}

{# Writes the results of 4 rows from `row` on, whose first span is at `first` in `wide`: {sums}{i} are those of the token
   `token` + offsets[i], of which `count` exist. Outliers are added here, and so is what widen.cl has left in `out`.
   Unless RAGGED, the rows are whole and aligned vectors of the result. #}
{% macro finish(row, first, sums, offsets) %}
{% set VECTORS = ROW_TILE // 4 %}
if ({{ row }} < rows) {
    const float4 unit = as_float4(fetch_inputs(wide, {{ first }} + UNIT_ROW * {{ VECTORS }})) * scale;
    const float4 last_scale = as_float4(fetch_inputs(wide, {{ first }} + RATIO_ROW * {{ VECTORS }}));
    const bool any_loud = (fetch_inputs(wide, {{ first }} + ANY_LOUD_ROW * {{ VECTORS }})).x;
    const float4 added = has_bias ? vload4(0, bias + column + {{ row }}) : (float4)0.0f;
    const uint halves = 2 * ((uint){{ row }} / ROW_TILE * cols * ROW_TILE + (uint){{ row }} % ROW_TILE), list_size = 8 * {{ list_size("cols") }};
    uint list = token * list_size, place = 4 * (token * out_stride + column + {{ row }});  // in bytes
    {% for offset in offsets %}
    if (count > {{ offset }}) {
        const uint2 header = *at_byte(uint2, outliers, list);
        float4 value = to_floats({{ sums }}{{ loop.index0 }}) * last_scale * as_float(header.y);
        for (uint entry = list + 8 * LIST_HEADER; entry < header.x; entry += 8) {
            const uint2 outlier = *at_byte(uint2, outliers, entry), pairs = *at_byte(uint2, exact, halves + outlier.x);
            value = MAD(four_halves(pairs), (float4)as_float(outlier.y), value);
        }
        {% if RAGGED %}
        global float *result = at_byte(float, out, place);
        if (any_loud) value += vload4(0, result);
        value = MAD(value, unit, added);
        store_some(value, result, rows - {{ row }});
        {% else %}
        global float4 *result = at_byte(float4, out, place);
        if (any_loud) value += *result;
        *result = MAD(value, unit, added);
        {% endif %}
    }
    {% if not loop.last %}
    list += {{ loop.nextitem - offset }} * list_size, place += {{ 4 * (loop.nextitem - offset) }} * out_stride;
    {% endif %}
    {% endfor %}
}
{% endmacro %}
