{# Loads and unpacks VECTOR neighbouring rows of `type`, a kernels/unpack.py Unpacker. The rows are named x, y, z and w.
   `at` is the cursor of a step, and `body` that of one of its blocks; a row's next word is TILE / VECTOR further. #}
{% set NEXT = TILE // VECTOR %}
{% set ROWS = "xyzw"[:VECTOR] %}

{# The cursor of a row's first step. #}
{% macro first_step(type, weights, row) -%}
    seek({{ weights }}, (uint){{ row }} / TILE * {{ type.row_words("cols") }} * {{ NEXT }} + (uint){{ row }} % TILE / VECTOR)
{%- endmacro %}

{# Once in a kernel, before any lane leaves. A byte of two nibbles finds both their values here, as low | high << 16. #}
{% macro lookup_tables(types) %}
{% for type in types | selectattr("quant.lookup") | unique(attribute="table") if LOOKUP == "pairs" %}
local uint pairs_{{ type.table_name }}[256];
for (uint i = lane; i < 256; i += LANES) pairs_{{ type.table_name }}[i] = {{ type.table_value("i") }} | {{ type.table_value("(i >> 4)") }} << 16;
sync();
{% endfor %}
{% endmacro %}

{# Declares q{j}{row} for `count` j from `first` on: quants 4j to 4j + 3 of the block, each with type.offset added.
   If `for_inputs`, they are in the order that the macro `inputs` gives. #}
{% macro quants(type, weights, first, count, for_inputs=false) %}
{% for i in type.quant_words(first, count) %}
const words packed{{ first }}_{{ i }} = fetch({{ weights }}, body + {{ i * NEXT }});
{% endfor %}
{% for row in ROWS %}
{% set word = ("packed%d_{}.%s" % (first, row)).format %}
{% if type.quant.lookup %}
{% for j in range(first, first + count, 2) %}
{{ looked_up(type, word(j // 2), "q%d%s" % (j, row), "q%d%s" % (j + 1, row), for_inputs) -}}
{% endfor %}
{% else %}
const uint {% for j in range(first, first + count) %}q{{ j }}{{ row }} = {{ type.quants(j, word) }}{{ ";" if loop.last else ", " }}{% endfor %}

{% endif %}
{% endfor %}
{% endmacro %}

{# The values of a word's low nibbles, and of its high ones. #}
{% macro looked_up(type, word, low, high, for_inputs) %}
{% if LOOKUP == "pairs" %}
{% set pair = "*(local const uint *)((local const uchar *)pairs_%s + byte_times_4(%s, %%d))" % (type.table_name, word) %}
const uint {{ low }}_01 = {{ pair % 0 }} | {{ pair % 1 }} << 8, {{ low }}_23 = {{ pair % 2 }} | {{ pair % 3 }} << 8;
{% if for_inputs and TOKENS == 1 %}
const uint {{ low }} = {{ low }}_01, {{ high }} = {{ low }}_23;
{% else %}
const uint {{ low }} = lower_halves({{ low }}_01, {{ low }}_23), {{ high }} = upper_halves({{ low }}_01, {{ low }}_23);
{% endif %}
{% elif LOOKUP == "permute" %}
{# Each half of the table has one sign, so it is held as sizes below 128, and gives 0 for a nibble of the other half. #}
{% for half, shift in (("01", ""), ("23", " >> 16")) %}
const uint {{ low }}_{{ half }} = 0x80808080u
    {%- for sign, sizes in type.table_halves %} {{ sign }} permute({{ sizes }}, ({{ word }}{{ " ^ 0x88888888u" if loop.last }}){{ shift }}){% endfor %};
{% endfor %}
const uint {{ low }} = permute({{ low }}_01, {{ low }}_23, 0x6420u), {{ high }} = permute({{ low }}_01, {{ low }}_23, 0x7531u);
{% else %}
{% for name in (low, high) %}
{% set upper = 4 * loop.index0 %}
const uint {{ name }} = {% for byte in range(4) %}{{ type.table_value("(%s >> %d)" % (word, 8 * byte + upper)) }} << {{ 8 * byte }}{{ ";" if loop.last else " | " }}{% endfor %}

{% endfor %}
{% endif %}
{% endmacro %}

{# Declares a vector of 16 inputs. A table of pairs gives two words of quants with their middle quarters swapped, and for
   one token it is cheaper to swap the inputs, which all the rows share. #}
{% macro inputs(type, name, load) %}
{% if type.quant.lookup and LOOKUP == "pairs" and TOKENS == 1 %}
uint4 {{ name }} = {{ load }};
{{ name }} = (uint4)({% for a, b in ("xy", "zw") %}lower_halves({{ name }}.{{ a }}, {{ name }}.{{ b }}), upper_halves({{ name }}.{{ a }}, {{ name }}.{{ b }}){{ ", " if loop.first }}{% endfor %});
{% else %}
const uint4 {{ name }} = {{ load }};
{% endif %}
{% endmacro %}

{# Declares what the scales of a step's groups are made from. #}
{% macro step_scales(type, weights) %}
const words header = fetch({{ weights }}, at);
{% if type.has_sub_scales %}
const floats d = (floats)({% for row in ROWS %}{{ type.d("header." ~ row) }}{{ ", " if not loop.last }}{% endfor %});
{% if type.has_minimum %}
const floats m = (floats)({% for row in ROWS %}{{ type.m("header." ~ row) }}{{ ", " if not loop.last }}{% endfor %});
{% endif %}
{% endif %}
{% endmacro %}

{# Declares scale{g} and, if the type has one, minimum{g}, for group g of a block, which is a number or a Variable. #}
{% macro scales(type, weights, block, g) %}
{% set group = block * type.groups + g %}
{% set scale_word, minimum_word = type.scale_word(group), type.minimum_word(group) %}
const words scale_bits{{ g }} = {% if scale_word == 0 %}header{% else %}fetch({{ weights }}, at + {{ scale_word * NEXT }}){% endif %};
const floats scale{{ g }} = (floats)({% for row in ROWS %}{{ type.scale(group, "scale_bits%d.%s" % (g, row), "d." ~ row) }}{{ ", " if not loop.last }}{% endfor %});
{% if type.has_minimum %}
const words minimum_bits{{ g }} = {% if minimum_word == scale_word %}scale_bits{{ g }}{% else %}fetch({{ weights }}, at + {{ minimum_word * NEXT }}){% endif %};
const floats minimum{{ g }} = (floats)({% for row in ROWS %}{{ type.minimum(group, "minimum_bits%d.%s" % (g, row), "m." ~ row) }}{{ ", " if not loop.last }}{% endfor %});
{% endif %}
{% endmacro %}

{# The sum of the inputs that meet group g, from the last vector of their q8 block. #}
{% macro input_sum(type, metadata, g) -%}
    (int){{ "%s.y" % metadata if type.groups == 1 else "(%s.y - %s.z)" % (metadata, metadata) if g else "%s.z" % metadata }}
{%- endmacro %}

{% macro float_input_sum(type, metadata, g) -%}
    {{ "as_float(%s.w)" % metadata if type.groups == 1 else "(float)" ~ input_sum(type, metadata, g) }}
{%- endmacro %}

{# For a type that is not quantised: adds a step's 8 columns, 4 at a time, to the sums of the TOKENS tokens at `x`. #}
{% macro float_step(type, weights) %}
{% for first in (0, 4) %}
{
    {% for i in range(first, first + 4) %}
    {% set word = "packed%d" % type.float_word(i) %}
    {% if loop.changed(word) %}
    const words {{ word }} = fetch({{ weights }}, at + {{ type.float_word(i) * NEXT }});
    {% endif %}
    const floats w{{ i - first }} = (floats)({% for row in ROWS %}{{ type.float_weight(i, word ~ "." ~ row) }}{{ ", " if not loop.last }}{% endfor %});
    {% endfor %}
    {% for t in range(TOKENS) %}
    const float4 x{{ t }} = *(global const float4 *)(x + {{ t }} * x_stride + {{ first }});
    sum{{ t }} = MAD(w3, (floats)x{{ t }}.w, MAD(w2, (floats)x{{ t }}.z, MAD(w1, (floats)x{{ t }}.y, MAD(w0, (floats)x{{ t }}.x, sum{{ t }}))));
    {% endfor %}
}
{% endfor %}
{% endmacro %}

{# `start` plus the 16 products of half a block of one row with a vector of inputs. #}
{% macro dot_half(half, row, inputs, start) -%}
    {% for j in (3, 2, 1, 0) %}dot_word(q{{ 4 * half + j }}{{ row }}, {{ inputs }}.s{{ j }}, {% endfor %}{{ start }}))))
{%- endmacro %}
