// 1 to 16 tokens times quantised matrices, on any GPU. A lane unpacks a block of VECTOR rows into registers, and passes
// its tokens by. gpu/slices.cl shares the work out among the lanes, and adds their sums.
{% import "gpu/slices.cl" as work with context %}
{% import "gpu/unpack.cl" as unpack with context %}

KERNEL void NAME(global const uint4 *restrict x_q8, {{ work.arguments() }}) {
    {{ unpack.lookup_tables(TYPES) }}
    const int next_block = {{ 3 if SINGLE else "3 * x_stride" }};
    {% call(type, weights) work.each_matrix() %}
    CURSOR at = {{ unpack.first_step(type, weights, "row") }} + slice * {{ type.layout.words * unpack.NEXT }};
    global const uint4 *x = x_q8 + (slice * {{ type.blocks }} * next_block + 3 * token);
#pragma nounroll
    for (int left = (cols >> 5) - slice * {{ type.blocks }}; left > 0; left -= slices * {{ type.blocks }}) {
        {{ unpack.step_scales(type, weights) }}
        CURSOR body = at + {{ type.layout.header * unpack.NEXT }};
        {% for block in (range(type.blocks) if UNROLLED else [Variable("block")]) %}
        {{ "" if UNROLLED else "for (uint block = 0; block < min(left, %d); block++) " % type.blocks }}{
            {{ unpack.quants(type, weights, 0, 8) }}
            {% for g in range(type.groups) %}
            {{ unpack.scales(type, weights, block, g) }}
            {% endfor %}
            {% for t in range(TOKENS) %}
            {{ "if (count > %d) " % (t // 2 * 2) if t > 1 }}{
                const uint4 low = x[{{ 3 * t }}], high = x[{{ 3 * t + 1 }}], metadata = x[{{ 3 * t + 2 }}];
                ints products;
                {% for g in range(type.groups) %}
                products = {{ -type.offset }} * {{ unpack.input_sum(type, "metadata", g) }};
                {% for j in range(8 // type.groups * g, 8 // type.groups * (g + 1)) %}
                {% for row in unpack.ROWS %}products.{{ row }} = dot_word(q{{ j }}{{ row }}, {{ "low" if j < 4 else "high" }}.s{{ j % 4 }}, products.{{ row }}); {% endfor %}

                {% endfor %}
                floats scaled{{ g }} = to_floats(products) * scale{{ g }};
                {% if type.has_minimum %}
                scaled{{ g }} = MAD(minimum{{ g }}, (floats){{ unpack.float_input_sum(type, "metadata", g) }}, scaled{{ g }});
                {% endif %}
                sum{{ t }} = MAD(scaled{{ g }}, (floats)as_float(metadata.x), sum{{ t }});
                {% endfor %}
            }
            {% endfor %}
            body += {{ type.block_words * unpack.NEXT }}, x += next_block;
        }
        {% endfor %}
        at += slices * {{ type.layout.words * unpack.NEXT }}, x += (slices - 1) * {{ type.blocks }} * next_block;
    }
    {% endcall %}
}
