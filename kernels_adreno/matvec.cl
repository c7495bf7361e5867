// Decode on Adreno: 1 to 16 tokens times quantised matrices.
//
// A lane has VECTOR neighbouring rows and every `slices`-th step of their columns, so a quarter of a wave reads 256 bytes
// in a row. Registers are plentiful, so a whole block is unpacked once and the tokens pass by it, each in a branch of
// its own: two tokens then pay for two, and the arithmetic of each is exactly that of a single token.
// gpu/slices.cl adds the slices in local memory, since the width of a subgroup cannot be trusted here.
{% import "gpu/slices.cl" as work with context %}
{% import "gpu/unpack.cl" as unpack with context %}

KERNEL void NAME(INPUTS x_q8, {{ work.arguments() }}) {
    {{ unpack.lookup_tables(TYPES) }}
    // q8 blocks lie as [block][token], 3 vectors each: 16 inputs, 16 more, and their scale and sums.
    const int next_block = {{ 3 if SINGLE else "3 * x_stride" }};

    {% call(type, weights) work.each_matrix() %}
    {% set step_size = type.layout.words * unpack.NEXT %}
    CURSOR at = {{ unpack.first_step(type, weights, "row") }} + slice * {{ step_size }};
    INPUT_CURSOR x = seek(x_q8, slice * {{ type.blocks }} * next_block + 3 * token);

    for (int blocks_left = (cols >> 5) - slice * {{ type.blocks }}; blocks_left > 0; blocks_left -= slices * {{ type.blocks }}) {
        {{ unpack.step_scales(type, weights) }}
        CURSOR body = at + {{ type.layout.header * unpack.NEXT }};

        // For one token a RUN of blocks is written out, which keeps the texture unit busy while the first is multiplied.
        {% set run = [RUN, type.blocks] | min if UNROLLED else 1 %}
        {% set rolled = run < type.blocks %}
        {{ "for (uint run = 0; %d * run < min(blocks_left, %d); run++) " % (run, type.blocks) if rolled }}{
            {% for i in range(run) %}
            {
                {{ unpack.quants(type, weights, 0, 8, for_inputs=true) }}
                {% for g in range(type.groups) %}
                {{ unpack.scales(type, weights, Variable("run") * run + i if rolled else i, g) }}
                {% endfor %}

                {% for t in range(TOKENS) %}
                {{ "if (count > %d) " % t if t > 1 }}{
                    const uint4 metadata = fetch_inputs(x_q8, x + {{ 3 * t + 2 }});
                    ints products;
                    {% for half in (0, 1) %}
                    {% set g = half * (type.groups - 1) %}
                    {% if g == half %}
                    // The quants are unsigned, so the products start by taking their offset back.
                    products = {{ "mul24(%d, %s)" % (-type.offset, unpack.input_sum(type, "metadata", g)) if type.offset else 0 }};
                    {% endif %}
                    {{ unpack.inputs(type, "x%d" % half, "fetch_inputs(x_q8, x + %d)" % (3 * t + half)) }}
                    {% for row in unpack.ROWS %}
                    products.{{ row }} = {{ unpack.dot_half(half, row, "x%d" % half, "products." ~ row) }};
                    {% endfor %}
                    {% if half or type.groups == 2 %}
                    floats scaled{{ g }} = to_floats(products) * scale{{ g }};
                    {% if type.has_minimum %}
                    scaled{{ g }} = MAD(minimum{{ g }}, (floats){{ unpack.float_input_sum(type, "metadata", g) }}, scaled{{ g }});
                    {% endif %}
                    sum{{ t }} = MAD(scaled{{ g }}, (floats)as_float(metadata.x), sum{{ t }});
                    {% endif %}
                    {% endfor %}
                }
                {% endfor %}
                body += {{ type.block_words * unpack.NEXT }}, x += next_block;
            }
            {% endfor %}
        }
        at += slices * {{ step_size }}, x += (slices - 1) * {{ type.blocks }} * next_block;
    }
    {% endcall %}
}
