// Attention in prefill on a GPU: one tile of prefill.cl.
//
// Lanes are [part][vector]: a lane has a vector of 4 queries, and one of 8 parts of the work. That is 8 of a page's keys
// in scoring, and 8 of each 64 channels in mixing, so three loads feed 32 products. The softmax's weights pass from one
// to the other through local memory. The mixed values stay in registers where a lane has enough of them.
// Queries as floats would not fit in local memory, and few pages need them, so they lie in `scratch` as [head][value][token].
{% import "attention/cache.cl" as kv with context %}
{% import "attention/prefill.cl" as prefill with context %}
{% from "attention/gpu_quantize.cl" import hadamard, quantize with context %}
{% from "results.cl" import emit with context %}
{% from "attention/gpu_softmax.cl" import raise %}
{% set VECTORS = TOKENS // 4 %}
{% set rounds = range(-(-DIMS // 64)) %}
{% set eight = range(8) %}

{% macro mixed(round, j) %}{{ "mixed%d_%d" % (round, j) if IN_REGISTERS else "mixed[%d + lane]" % ((round * 8 + j) * LANES) }}{% endmacro %}
{% macro of_query(i) %}column[({{ i }}) * scratch_stride]{% endmacro %}
{% macro of_eight(name, j) %}{{ name }}{{ j // 4 }}.{{ "xyzw"[j % 4] }}{% endmacro %}
{% macro if_part_has(round) %}{{ "if (%d + 8 * part < DIMS) " % (64 * round) if 64 * round + 64 > DIMS }}{% endmacro %}

{# Declares 8 values of a packed page from `at` on. #}
{% macro load_eight(type, name, at) %}
const {{ type }}4 {{ name }}0 = *(global const {{ type }}4 *)({{ at }}), {{ name }}1 = ((global const {{ type }}4 *)({{ at }}))[1];
{% endmacro %}

{# Declares sum0 to sum7: the dot products of `values` / 4 vectors of words with 8 columns of rows of `width` words. #}
{% macro multiply_bytes(vectors, columns, width, values, biases) %}
{% set together = 2 if values == "dims" and DIMS % 16 else 4 %}
{% if biases %}
{{ load_eight("int", "bias", biases) }}
{% endif %}
ints {% for j in eight %}sum{{ j }} = {{ of_eight("bias", j) if biases else 0 }}{{ ";" if loop.last else "," }} {% endfor %}

global const uint *row = {{ columns }};
for (local const words *at = {{ vectors }} + v; at < {{ vectors }} + ({{ values }} >> 2) * VECTORS; at += {{ together * VECTORS }}, row += {{ together * width }}) {
    {% for i in range(together) %}
    {
        const words four = at[{{ i * VECTORS }}];
        {{ load_eight("uint", "words", "row + %d" % (i * width)) }}
        {% for j in eight %}
        {% for c in "xyzw" %}sum{{ j }}.{{ c }} = dot_word(four.{{ c }}, {{ of_eight("words", j) }}, sum{{ j }}.{{ c }}); {% endfor %}

        {% endfor %}
    }
    {% endfor %}
}
{% endmacro %}

{# From each lane's score0 to score7, declares the page's `highest` score and the `earlier` maximum of its queries. #}
{% macro share_maxima() %}
peaks[lane] = fmax(fmax(fmax(score0, score1), fmax(score2, score3)), fmax(fmax(score4, score5), fmax(score6, score7)));
const floats earlier = maxima[v];
sync();
floats highest = peaks[v];
{% for part in range(1, 8) %}
highest = fmax(highest, peaks[{{ part * VECTORS }} + v]);
{% endfor %}
{% endmacro %}

KERNEL void attention_prefill({{ prefill.ARGUMENTS }}, global float *scratch, int scratch_stride, {{ prefill.COUNTS }}, RESULT) {
    local floats weights[PAGE * VECTORS], peaks[LANES], denominators[LANES], maxima[VECTORS], rescales[VECTORS];
    local ints firsts[VECTORS], lasts[VECTORS];  // the positions that each query sees
    {% if INT8 %}
    local words query_codes[DIMS / 4 * VECTORS];
    local floats query_scales[VECTORS], shares[VECTORS];
    {% endif %}
    {% if IN_REGISTERS %}
    floats {% for r in rounds %}{% for j in eight %}{{ "," if r or j }} {{ mixed(r, j) }}{% endfor %}{% endfor %};
    {% else %}
    local floats mixed[{{ rounds | length * 8 * LANES }}];
    {% endif %}
    {{ prefill.find_tile() }}
    const int v = lane & (VECTORS - 1), part = (uint)lane / VECTORS;
    scratch += group_y * DIMS * scratch_stride + origin + from;

    // Two lanes prepare each query. Those past the last are at its position, and their results are dropped.
    const int query = lane & (TOKENS - 1), position = from + MIN(query, count - 1);
    global float *column = scratch + query;
    if (query < count) {
        {{ kv.prepare_query("column", "origin + position", "head", own="lane / TOKENS", lanes=2, apart="scratch_stride", size=DIMS) }}
    }
    sync_global();
    if (lane < TOKENS) {
        ((local int *)firsts)[lane] = MAX(position - behind, 0), ((local int *)lasts)[lane] = {{ prefill.last_seen("position") }};
        ((local float *)maxima)[lane] = NO_SCORE;
        {% if KV_BITS == 4 %}
        if (lane < count) {
            {{ hadamard(of_query, "dims") }}
        }
        {% endif %}
        {% if INT8 %}
        {% call(row, word) quantize(of_query, "dims", SPREAD, SIGNED_DOT) %}
        ((local uint *)query_codes)[{{ row }} * TOKENS + lane] = {{ word }};
        {% endcall %}
        ((local float *)query_scales)[lane] = lane < count ? fabs(scale * (1.0f / SPREAD)) : 0.0f;
        {% endif %}
    }
    denominators[lane] = 0.0f;
    {% for r in rounds %}
    {% for j in eight %}{{ mixed(r, j) }} = 0.0f; {% endfor %}

    {% endfor %}
    sync_global();
    {% if INT8 %}
    int largest_query_scale = 0;
    for (int i = 0; i < count; i++) largest_query_scale = max(largest_query_scale, ((local const int *)query_scales)[i]);
    {% endif %}

    const int oldest = firsts[0].x, newest = lasts[VECTORS - 1].w;
    for (int index = oldest / PAGE; index <= newest / PAGE; index++) {
        {% if INT8 %}
        // A query takes a packed page if its scale is below this. Scales compare as integers, so a NaN's is not.
        int scale_limit = 0;
        if ({{ prefill.is_packed() }}) {
            global const uint *page = {{ prefill.packed_page("index", "kv_head") }};
            const int key_scale = page[{{ prefill.LARGEST_KEY_SCALE }}];
            scale_limit = key_scale < 0x7F800000 ? as_int({{ prefill.LARGEST_SCALES }} / fmax(as_float(key_scale), 1e-30f)) : 0;
            {
                {{ multiply_bytes("query_codes", "page + 8 * part", PAGE, "dims", not SIGNED_DOT and "page + %d + 8 * part" % prefill.KEY_BIASES) }}
                {{ load_eight("float", "scales", "page + %d + 8 * part" % prefill.KEY_SCALES) }}
                floats slope = query_scales[v];
                {% for j in eight %}
                floats score{{ j }} = to_floats(sum{{ j }}) * {{ of_eight("scales", j) }};
                {% if SOFTCAP %}
                score{{ j }} *= slope, score{{ j }} = softcap(score{{ j }}, cap);
                {% endif %}
                {% endfor %}
                {{ share_maxima() }}
                floats left_out = 0.0f;
                {% for c in "xyzw" %}
                if (as_int(slope.{{ c }}) >= scale_limit) slope.{{ c }} = 0.0f, highest.{{ c }} = 0.0f, left_out.{{ c }} = LOWEST;
                {% if SOFTCAP %}
                else slope.{{ c }} = 1.0f;
                {% endif %}
                {% endfor %}
                highest *= slope;
                const floats intercept = {{ prefill.TOP_WEIGHT }} - highest;
                floats total = 0.0f;
                {% for j in eight %}
                score{{ j }} = native_exp2(MAD(score{{ j }}, slope, intercept)), total += score{{ j }};
                const words bits{{ j }} = as_words(score{{ j }} + {{ prefill.ROUNDER }});
                {% if j % 4 == 3 %}
                ((local words *)weights)[(2 * part + {{ j // 4 }}) * VECTORS + v] = (words)(
                    {% for c in "xyzw" %}
                    {{ prefill.join_bytes(["bits%d.%s" % (j - 3, c), "bits%d.%s" % (j - 2, c), "bits%d.%s" % (j - 1, c), "bits%d.%s" % (j, c)], 0, SIGNED_DOT) }}{{ "," if not loop.last }}
                    {% endfor %}
                );
                {% endif %}
                {% endfor %}
                highest += left_out;
                const floats maximum = fmax(earlier, highest);
                floats rescale = earlier - maximum, share = highest - maximum - {{ prefill.TOP_WEIGHT }};
                {{ raise("rescale") }}
                {{ raise("share") }}
                denominators[lane] = MAD(total, share, denominators[lane] * rescale);
                if (part == 0) maxima[v] = maximum, rescales[v] = rescale, shares[v] = share;
            }
            sync();

            {% for r in rounds %}
            {{ if_part_has(r) }}{
                global const uint *own = page + {{ 64 * r }} + 8 * part;
                {{ multiply_bytes("(local const words *)weights", "own + %d" % prefill.VALUES, PADDED, "page_size", SIGNED_DOT and "own + %d" % prefill.VALUE_BIASES) }}
                {{ load_eight("float", "scales", "own + %d" % prefill.VALUE_SCALES) }}
                const floats rescale = rescales[v], share = shares[v];
                {% for j in eight %}
                {{ mixed(r, j) }} = MAD(to_floats(sum{{ j }}) * {{ of_eight("scales", j) }}, share, {{ mixed(r, j) }} * rescale);
                {% endfor %}
            }
            {% endfor %}
        }
        if (largest_query_scale < scale_limit) continue;

        {% endif %}
        const int start = index * PAGE, begin = MAX(oldest - start, 0), end = MIN(newest + 1 - start, PAGE);
        const int width = {{ kv.page_width("index", "length") }};
        global const uchar *page = {{ kv.page("index", "kv_head", "width") }};
        {
            floats {% for j in eight %}score{{ j }} = 0.0f{{ ";" if loop.last else "," }} {% endfor %}

            global const float *at = scratch + 4 * v;
            for (int d = 0; d < (8 * part < end ? dims : 0); d += 2) {
                {% for i in range(2) %}
                {
                    const floats four = load_floats(at);
                    {{ kv.load_keys("keys0", "page", "8 * part", "d + %d" % i, "width") }}
                    {{ kv.load_keys("keys1", "page", "8 * part + 4", "d + %d" % i, "width") }}
                    {% for j in eight %}
                    score{{ j }} = MAD(four, (floats){{ of_eight("keys", j) }}, score{{ j }});
                    {% endfor %}
                    at += scratch_stride;
                }
                {% endfor %}
            }
            {% if SOFTCAP %}
            {% for j in eight %}
            score{{ j }} = softcap(score{{ j }}, cap);
            {% endfor %}
            {% endif %}
            {% for c in "xyzw" %}
            {
                const int first = {{ "as_int(query_scales[v].%s) < scale_limit ? 1 << 30 : " % c if INT8 }}firsts[v].{{ c }};
                const uint past_first = start + 8 * part - first, span = lasts[v].{{ c }} - firsts[v].{{ c }};
                {% for j in eight %}score{{ j }}.{{ c }} = past_first + {{ j }} <= span ? score{{ j }}.{{ c }} : LOWEST; {% endfor %}

            }
            {% endfor %}
            {{ share_maxima() }}
            const floats maximum = fmax(earlier, highest);
            floats rescale = earlier - maximum, total = 0.0f;
            {{ raise("rescale") }}
            {% for j in eight %}
            score{{ j }} -= maximum;
            {{ raise("score%d" % j) }}
            weights[(8 * part + {{ j }}) * VECTORS + v] = score{{ j }}, total += score{{ j }};
            {% endfor %}
            denominators[lane] = MAD(denominators[lane], rescale, total);
            if (part == 0) maxima[v] = maximum, rescales[v] = rescale;
        }
        sync();

        {% for r in rounds %}
        {{ if_part_has(r) }}{
            floats {% for j in eight %}sum{{ j }} = {{ mixed(r, j) }} * rescales[v]{{ ";" if loop.last else "," }} {% endfor %}

            for (int slot = begin; slot < end; slot++) {
                const floats four = weights[slot * VECTORS + v];
                {{ kv.load_values("values0", "page", "slot", "%d + 8 * part" % (64 * r), "width") }}
                {{ kv.load_values("values1", "page", "slot", "%d + 8 * part" % (64 * r + 4), "width") }}
                {% for j in eight %}
                sum{{ j }} = MAD(four, (floats){{ of_eight("values", j) }}, sum{{ j }});
                {% endfor %}
            }
            {% for j in eight %}{{ mixed(r, j) }} = sum{{ j }}; {% endfor %}

        }
        {% endfor %}
    }

    // 64 channels at a time turn through local memory, so that a lane has a block of 32 of one query.
    sync();
    const floats inverse = 1.0f / ({% for part in eight %}denominators[{{ part * VECTORS }} + v]{{ " + " if not loop.last }}{% endfor %});
    for (int round = 0; round < {{ rounds | length }}; round++) {
        {% for r in rounds %}
        if (round == {{ r }}) {
            {% for j in eight %}weights[(8 * part + {{ j }}) * VECTORS + v] = {{ mixed(r, j) }} * inverse; {% endfor %}

        }
        {% endfor %}
        sync();
        const int block = (uint)lane / TOKENS, channel = 64 * round + 32 * block;
        if (query < count && channel < HEAD_SIZE) {
            local const float *own = (local const float *)weights + 32 * block * TOKENS + query;
            floats values[8];
            {% for j in eight %}
            values[{{ j }}] = (floats)({% for i in range(4) %}own[{{ (4 * j + i) * TOKENS }}]{{ ", " if not loop.last }}{% endfor %});
            {% endfor %}
            {{ emit(FORMS, "values", "origin + from + query", "head * HEAD_SIZE + channel", "MIN(HEAD_SIZE - channel, 32)" if HEAD_SIZE % 32 else 32) }}
        }
        sync();
    }
}
