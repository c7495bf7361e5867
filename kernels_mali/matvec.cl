// Decode on Mali: 1 to 16 tokens times quantised matrices.
//
// A lane has VECTOR neighbouring rows and every `slices`-th step of their columns, so half a warp reads two whole cache
// lines. Nothing is staged, since local memory is only cache; gpu/slices.cl uses it once, to add the slices.
// A lane has 64 registers. For one token it has 4 rows, and unpacks half a block at a time. For a few it has 2 rows,
// and unpacks the quants under one scale; each token passes by them in a branch of its own, so two tokens pay for two.
//
// For one token, products start from the bits of the float LIFT, so they are that float plus their value, and one fused
// multiply-add both converts and scales them. It is exact, as a scale has at most 19 significant bits, so the bits are
// those of a conversion and a product, which take fewer registers and serve a few tokens.
{% import "gpu/slices.cl" as work with context %}
{% import "gpu/unpack.cl" as unpack with context %}
{% set LIFT = "12582912.0f" %}

KERNEL void NAME(global const uint4 *restrict x_q8, {{ work.arguments() }}) {
    {{ unpack.lookup_tables(TYPES) }}
    // q8 blocks lie as [block][token], 3 vectors each: 16 inputs, 16 more, and their scale and sums.
    const int next_block = {{ 3 if SINGLE else "3 * x_stride" }};

    {% call(type, weights) work.each_matrix() %}
    {% set step_size = type.layout.words * unpack.NEXT %}
    CURSOR at = {{ unpack.first_step(type, weights, "row") }} + slice * {{ step_size }};

    {% if TOKENS == 1 %}
    const uint stride = slices * {{ step_size * 4 * VECTOR }};
    // One token has registers for a second cursor, which saves working its address out at each step.
    global const uint4 *x_at = at_byte(uint4, x_q8, 16 * (slice * {{ type.blocks }} * next_block + 3 * token));
    const uint x_bytes = slices * {{ 16 * type.blocks }} * next_block, blocks = slices * {{ type.blocks }};
    for (int blocks_left = (cols >> 5) - slice * {{ type.blocks }}; blocks_left > 0; blocks_left -= blocks) {
        global const uint4 *x = x_at;
    {% else %}
    for (uint first = slice * {{ type.blocks }}; 32 * first < cols; first += slices * {{ type.blocks }}) {
        global const uint4 *x = at_byte(uint4, x_q8, 16 * (first * next_block + 3 * token));
        const int blocks_left = cols / 32u - first;
    {% endif %}
        {{ unpack.step_scales(type, weights) if UNROLLED }}
        CURSOR body = at + {{ type.layout.header * unpack.NEXT }};

        // For one token the blocks are written out, so that every shift is a constant.
        {% for block in (range(type.blocks) if UNROLLED else [Variable("block")]) %}
        {{ "for (uint block = 0; block < min(blocks_left, %d); block++) " % type.blocks if not UNROLLED }}{
            {{ unpack.step_scales(type, weights) if not UNROLLED }}
            {% for g in range(type.groups) %}
            {% set halves = [0, 1] if type.groups == 1 else [g] %}
            {% if TOKENS > 1 %}
            {{ unpack.quants(type, weights, 4 * g, 4 * halves | length, for_inputs=true) }}
            {{ unpack.scales(type, weights, block, g) }}
            {% endif %}

            {% for t in range(TOKENS) %}
            {{ "if (count > %d) " % t if t }}{
                {% if type.offset or TOKENS == 1 %}
                const uint4 metadata = x[{{ 3 * t + 2 }}];
                {% endif %}
                ints products = {{ "as_int(LIFT)" if TOKENS == 1 else 0 }}{{ " - %d * %s" % (type.offset, unpack.input_sum(type, "metadata", g)) if type.offset }};
                {% for half in halves %}
                {% if TOKENS == 1 %}
                {{ unpack.quants(type, weights, 4 * half, 4, for_inputs=true) }}
                {% endif %}
                {{ unpack.inputs(type, "x%d" % half, "x[%d]" % (3 * t + half)) }}
                {% for row in unpack.ROWS %}
                products.{{ row }} = {{ unpack.dot_half(half, row, "x%d" % half, "products." ~ row) }};
                {% endfor %}
                {% endfor %}
                {% if not type.offset and TOKENS > 1 %}
                const uint4 metadata = x[{{ 3 * t + 2 }}];
                {% endif %}
                {% if TOKENS == 1 %}
                {{ unpack.scales(type, weights, block, g) }}
                floats scaled = fma(as_floats(products), scale{{ g }}, scale{{ g }} * -LIFT);
                {% else %}
                floats scaled = to_floats(products) * scale{{ g }};
                {% endif %}
                {% if type.has_minimum %}
                scaled = fma(minimum{{ g }}, (floats){{ unpack.float_input_sum(type, "metadata", g) }}, scaled);
                {% endif %}
                sum{{ t }} = fma(scaled, (floats)as_float(metadata.x), sum{{ t }});
            }
            {% endfor %}
            {% endfor %}
            body += {{ type.block_words * unpack.NEXT }}, x = at_byte(uint4, x, 16 * next_block);
        }
        {% endfor %}
        {% if TOKENS == 1 %}
        at = advanced(at, stride), x_at = at_byte(uint4, x_at, x_bytes);
        {% else %}
        at = advanced(at, slices * {{ step_size * 4 * VECTOR }});
        {% endif %}
    }
    {% endcall %}
}
