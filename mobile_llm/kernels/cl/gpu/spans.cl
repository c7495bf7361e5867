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

{# Writes the results of a lane's vectors of 4 rows, which begin at `row` and lie `apart` vectors from each other in one
   tile. The first one's first span is at `first` in `wide`. sums[v]{i} are those of the token `token` + offsets[i], of
   which `count` exist. Outliers are added here, and so is what widen.cl has left in `out`.
   Unless RAGGED, the rows are whole and aligned vectors of the result. #}
{% macro finish(row, first, sums, offsets, apart=0) %}
{% set VECTORS, own = ROW_TILE // 4, range(sums | length) %}
if ({{ row }} < rows) {
    {% for v in own %}
    const float4 unit{{ v }} = as_float4(fetch_inputs(wide, {{ first }} + {{ UNIT_ROW * VECTORS + v * apart }})) * scale;
    const float4 last_scale{{ v }} = as_float4(fetch_inputs(wide, {{ first }} + {{ RATIO_ROW * VECTORS + v * apart }}));
    const bool any_loud{{ v }} = (fetch_inputs(wide, {{ first }} + {{ ANY_LOUD_ROW * VECTORS + v * apart }})).x;
    const int left{{ v }} = rows - {{ row }} - {{ 4 * v * apart }};
    const float4 added{{ v }} = has_bias && left{{ v }} > 0 ? vload4({{ v * apart }}, bias + column + {{ row }}) : (float4)0.0f;
    {% endfor %}
    const uint halves = 2 * ((uint){{ row }} / ROW_TILE * cols * ROW_TILE + (uint){{ row }} % ROW_TILE), list_size = 8 * {{ list_size("cols") }};
    uint list = token * list_size, place = 4 * (token * out_stride + column + {{ row }});  // in bytes
    {% for offset in offsets %}
    {% set i = loop.index0 %}
    if (count > {{ offset }}) {
        const uint2 header = *at_byte(uint2, outliers, list);
        {% for v in own %}
        float4 value{{ v }} = to_floats({{ sums[v] }}{{ i }}) * last_scale{{ v }} * as_float(header.y);
        {% endfor %}
        for (uint entry = list + 8 * LIST_HEADER; entry < header.x; entry += 8) {
            const uint2 outlier = *at_byte(uint2, outliers, entry);
            global const uint2 *weights = at_byte(uint2, exact, halves + outlier.x);
            {% for v in own %}
            const uint2 pairs{{ v }} = weights[{{ v * apart }}];
            value{{ v }} = MAD(four_halves(pairs{{ v }}), (float4)as_float(outlier.y), value{{ v }});
            {% endfor %}
        }
        global float *result = at_byte(float, out, place);
        {% for v in own %}
        {{ "if (left%d > 0) " % v if v }}{
            {% if RAGGED %}
            global float *to = result + {{ 4 * v * apart }};
            if (any_loud{{ v }}) value{{ v }} += vload4(0, to);
            value{{ v }} = MAD(value{{ v }}, unit{{ v }}, added{{ v }});
            store_some(value{{ v }}, to, left{{ v }});
            {% else %}
            global float4 *to = (global float4 *)result + {{ v * apart }};
            if (any_loud{{ v }}) value{{ v }} += *to;
            *to = MAD(value{{ v }}, unit{{ v }}, added{{ v }});
            {% endif %}
        }
        {% endfor %}
    }
    {% if not loop.last %}
    list += {{ loop.nextitem - offset }} * list_size, place += {{ 4 * (loop.nextitem - offset) }} * out_stride;
    {% endif %}
    {% endfor %}
}
{% endmacro %}
