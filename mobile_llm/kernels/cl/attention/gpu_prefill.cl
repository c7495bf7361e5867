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
{% from "attention/gpu_softmax.cl" import capped, raise %}
{% set VECTORS = TOKENS // 4 %}
{% set ROUNDS = -(-DIMS // 64) %}
{% set eight = range(8) %}

{% macro mixed(round, j) %}{{ "mixed%d_%d" % (round, j) if IN_REGISTERS else "own_mixed[%d]" % (j * LANES) }}{% endmacro %}
{% macro own_weights(j) %}weights[(8 * part + {{ j }}) * VECTORS + v]{% endmacro %}
{% macro of_query(i) %}column[({{ i }}) * scratch_stride]{% endmacro %}
{% macro of_eight(name, j) %}{{ name }}{{ j // 4 }}.{{ "xyzw"[j % 4] }}{% endmacro %}

{# A Mali lane has no registers to spare for what describes the tile, so each phase reads it from local memory.
   With the mask among that, addresses too are worked out afresh, and not kept from phase to phase. #}
{% set described = ("table", "kv_head", "from", "lane_mask", "length", "scratch_at", "count", "head", "origin") %}
{% macro recall() %}
const int {% for name in described %}{{ name }} = tile[{{ loop.index0 }}]{{ ";" if loop.last else "," }} {% endfor %}

const uint own_lane = lane & lane_mask, v = own_lane % VECTORS, part = own_lane / VECTORS;
{% endmacro %}

{# Declares a page of the cache, and the slots of it that any query sees. #}
{% macro find_floats() %}
const int start = index * PAGE, begin = max(firsts[0].x - start, 0), end = min(lasts[VECTORS - 1].w + 1 - start, PAGE);
const int width = {{ kv.page_width("index", "length") }};
global const uchar *page = {{ kv.page("index", "kv_head", "width") }};
{% endmacro %}

{# Runs the caller for each 8 channels that are the lane's, from `channel` on. #}
{% macro each_round() %}
{% for round in range(ROUNDS if IN_REGISTERS else 1) %}
{% if IN_REGISTERS %}
{
    const int round = {{ round }};
{% else %}
for (int round = 0; 64 * round < dims; round++) {
{% endif %}
    {{ recall() }}
    const uint channel = 64 * round + 8 * part;
    {{ "if (channel < DIMS) " if DIMS % 64 }}{
        {% if not IN_REGISTERS %}
        local floats *own_mixed = mixed + round * 8 * LANES + own_lane;
        {% endif %}
        {{ caller(round) }}
    }
}
{% endfor %}
{% endmacro %}

{# Declares 8 values of a packed page from `at` on. #}
{% macro load_eight(type, name, at) %}
const {{ type }}4 {{ name }}0 = *(global const {{ type }}4 *)({{ at }}), {{ name }}1 = ((global const {{ type }}4 *)({{ at }}))[1];
{% endmacro %}

{# Declares sum0 to sum7: the dot products of `values` / 4 vectors of words with 8 columns of rows of `width` words.
   The vectors lie in pairs, `pairs_apart` rows apart. It leaves `row` just past the last. #}
{% macro multiply_bytes(vectors, columns, width, values, biases, pairs_apart=2) %}
{% set together = 2 if values == "dims" and DIMS % 16 else 4 %}
{% if biases %}
{{ load_eight("int", "bias", "packed + (%s)" % biases) }}
{% endif %}
ints {% for j in eight %}sum{{ j }} = {{ of_eight("bias", j) if biases else 0 }}{{ ";" if loop.last else "," }} {% endfor %}

global const uint *row = packed + ({{ columns }});
for (uint done = 0; done < {{ values }}; done += {{ 4 * together }}, row += {{ together * width }}) {
    local const words *at = {{ vectors }} + v + done / 8 * {{ pairs_apart * VECTORS }};
    {% for i in range(together) %}
    {
        const words four = at[{{ (i // 2 * pairs_apart + i % 2) * VECTORS }}];
        {{ load_eight("uint", "words", "row + %d" % (i * width)) }}
        {% for j in eight %}
        {% for c in "xyzw" %}sum{{ j }}.{{ c }} = dot_word(four.{{ c }}, {{ of_eight("words", j) }}, sum{{ j }}.{{ c }}); {% endfor %}

        {% endfor %}
    }
    {% endfor %}
}
{% endmacro %}

{# From each lane's score0 to score7, declares the page's `highest` score and the `earlier` maximum of its queries.
   Where registers are short, scores wait in the lane's rows of `weights`; but for the first two, which other lanes may
   still be reading as int8. #}
{% macro kept(j) %}{{ "score%d" % j if IN_REGISTERS or j < 2 else own_weights(j) }}{% endmacro %}
{% macro share_maxima() %}
peaks[own_lane] = fmax(fmax(fmax(score0, score1), fmax(score2, score3)), fmax(fmax(score4, score5), fmax(score6, score7)));
{% for j in eight if j >= 2 and not IN_REGISTERS %}
{{ own_weights(j) }} = score{{ j }};
{% endfor %}
const floats earlier = maxima[v];
sync();
floats highest = peaks[v];
{% for part in range(1, 8) %}
highest = fmax(highest, peaks[{{ part * VECTORS }} + v]);
{% endfor %}
{% endmacro %}

KERNEL void attention_prefill({{ prefill.ARGUMENTS }}, global float *scratch, int scratch_stride, {{ prefill.COUNTS }}, RESULT) {
    local floats weights[PAGE * VECTORS], peaks[LANES], denominators[LANES], maxima[VECTORS], rescales[VECTORS];
    local int tile[{{ described | length }}];
    local ints firsts[VECTORS], lasts[VECTORS];  // the positions that each query sees
    {% if INT8 %}
    local words query_codes[DIMS / 4 * VECTORS];
    local floats query_scales[VECTORS], shares[VECTORS];
    local int largest_query_scale, scale_limit;  // as integers, so that a NaN is the largest
    {% endif %}
    {% if IN_REGISTERS %}
    floats {% for r in range(ROUNDS) %}{% for j in eight %}{{ "," if r or j }} {{ mixed(r, j) }} = 0.0f{% endfor %}{% endfor %};
    {% else %}
    local floats mixed[ROUNDS * 8 * LANES];
    for (int i = lane; i < CEIL_DIV(dims, 64) * 8 * LANES; i += LANES) mixed[i] = 0.0f;
    {% endif %}
    {{ prefill.find_tile() }}
    const int lane_mask = LANES - 1, scratch_at = group_y * DIMS * scratch_stride + origin + from;
    if (lane == 0) {% for name in described %}tile[{{ loop.index0 }}] = {{ name }}{{ ";" if loop.last else "," }} {% endfor %}


    // Two lanes prepare each query. Those past the last are at its position, and their results are dropped.
    const int query = lane & (TOKENS - 1), position = from + MIN(query, count - 1);
    global float *column = scratch + (scratch_at + query);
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
    sync_global();
    {% if INT8 %}
    if (lane == 0) {
        int largest = 0;
        for (int i = 0; i < count; i++) largest = max(largest, ((local const int *)query_scales)[i]);
        largest_query_scale = largest;
    }
    sync();
    {% endif %}

    for (int index = (uint)firsts[0].x / PAGE; index <= lasts[VECTORS - 1].w / PAGE; index++) {
        {% if INT8 %}
        int limit = 0;  // the queries whose scales are below it have read the page as int8
        {{ recall() }}
        if ({{ prefill.is_packed() }}) {
            {
                const uint page = {{ prefill.packed_at("index", "kv_head") }};
                if (own_lane == 0) scale_limit = packed[page + {{ prefill.SCALE_LIMIT }}];
                {{ multiply_bytes("query_codes", "page + 8 * part", PAGE, "dims", not SIGNED_DOT and "page + %d + 8 * part" % prefill.KEY_BIASES) }}
                {{ load_eight("float", "scales", "row + %d" % (prefill.KEY_SCALES - DIMS // 4 * PAGE)) }}
                {% for j in eight %}
                floats score{{ j }} = to_floats(sum{{ j }}) * {{ of_eight("scales", j) }};
                {% endfor %}
                {% if SOFTCAP %}
                {% for j in eight %}
                score{{ j }} *= query_scales[v], score{{ j }} = {{ capped("score%d" % j) }};
                {% endfor %}
                {% endif %}
                {{ share_maxima() }}
                limit = scale_limit;
                const ints taking = as_ints(query_scales[v]) < limit;
                const floats slope = select((floats)0.0f, {{ "(floats)1.0f" if SOFTCAP else "query_scales[v]" }}, taking);
                const floats intercept = {{ prefill.TOP_WEIGHT }} - highest * slope;
                floats total = 0.0f;
                {% for j in eight %}
                score{{ j }} = native_exp2(MAD({{ kept(j) }}, slope, intercept)), total += score{{ j }};
                const words bits{{ j }} = as_words(score{{ j }} + {{ prefill.ROUNDER }});
                {% if j % 4 == 3 %}
                *(local words *)&{{ own_weights(j // 4) }} = (words)(
                    {% for c in "xyzw" %}
                    {{ prefill.join_bytes(["bits%d.%s" % (j - 3, c), "bits%d.%s" % (j - 2, c), "bits%d.%s" % (j - 1, c), "bits%d.%s" % (j, c)], 0, SIGNED_DOT) }}{{ "," if not loop.last }}
                    {% endfor %}
                );
                {% endif %}
                {% endfor %}
                highest = select((floats)LOWEST, highest * slope, taking);
                const floats maximum = fmax(earlier, highest);
                floats rescale = earlier - maximum, share = highest - maximum - {{ prefill.TOP_WEIGHT }};
                {{ raise("rescale") }}
                {{ raise("share") }}
                denominators[own_lane] = MAD(select((floats)0.0f, total, taking), share, denominators[own_lane] * rescale);
                if (part == 0) maxima[v] = maximum, rescales[v] = rescale, shares[v] = share;
            }
            sync();

            {% call(r) each_round() %}
                const uint own = {{ prefill.packed_at("index", "kv_head") }} + channel;
                {{ multiply_bytes("(local const words *)weights", "own + %d" % prefill.VALUES, PADDED, "page_size", SIGNED_DOT and "own + %d" % prefill.VALUE_BIASES, 8) }}
                {{ load_eight("float", "scales", "row + %d" % (prefill.VALUE_SCALES - 2 * prefill.VALUES)) }}
                {% for j in eight %}
                floats added{{ j }} = to_floats(sum{{ j }}) * {{ of_eight("scales", j) }};
                {% endfor %}
                {% for j in eight %}added{{ j }} *= shares[v]; {% endfor %}

                const floats rescale = rescales[v];
                {% for j in eight %}
                {{ mixed(r, j) }} = MAD({{ mixed(r, j) }}, rescale, added{{ j }});
                {% endfor %}
            {% endcall %}
        }
        {% endif %}

        {{ "if (largest_query_scale >= limit) " if INT8 }}{
            {
                {{ recall() }}
                {{ find_floats() }}
                floats {% for j in eight %}score{{ j }} = 0.0f{{ ";" if loop.last else "," }} {% endfor %}

                uint at = scratch_at + 4 * v;
                for (int d = (int)(8 * part) < end ? 0 : DIMS; d < dims; d++, at += scratch_stride) {
                    const floats four = load_floats(scratch + at);
                    {% for j in eight %}
                    {{ kv.load_keys("keys%d" % (j // 4), "page", "8 * part + %d" % j, "d", "width") if j % 4 == 0 }}
                    score{{ j }} = MAD(four, (floats){{ of_eight("keys", j) }}, score{{ j }});
                    {% endfor %}
                }
                const ints first = {{ "select(firsts[v], (ints)(1 << 30), as_ints(query_scales[v]) < limit)" if INT8 else "firsts[v]" }};
                const words past_first = as_words(index * PAGE + (int)(8 * part) - first), span = as_words(lasts[v] - firsts[v]);
                {% for j in eight %}
                score{{ j }} = select((floats)LOWEST, {{ capped("score%d" % j) if SOFTCAP else "score%d" % j }}, past_first + {{ j }}u <= span);
                {% endfor %}
                {{ share_maxima() }}
                const floats maximum = fmax(earlier, highest);
                floats rescale = earlier - maximum, total = 0.0f;
                {{ raise("rescale") }}
                {% for j in eight %}
                score{{ j }} = {{ kept(j) }} - maximum;
                {{ raise("score%d" % j) }}
                {{ own_weights(j) }} = score{{ j }}, total += score{{ j }};
                {% endfor %}
                denominators[own_lane] = MAD(denominators[own_lane], rescale, total);
                if (part == 0) maxima[v] = maximum, rescales[v] = rescale;
            }
            sync();

            {% call(r) each_round() %}
                {{ find_floats() }}
                floats {% for j in eight %}sum{{ j }} = 0.0f{{ ";" if loop.last else "," }} {% endfor %}

                for (int slot = begin; slot < end; slot++) {
                    const floats four = weights[slot * VECTORS + v];
                    {% for j in eight %}
                    {{ kv.load_values("values%d" % (j // 4), "page", "slot", "channel + %d" % j, "width") if j % 4 == 0 }}
                    sum{{ j }} = MAD(four, (floats){{ of_eight("values", j) }}, sum{{ j }});
                    {% endfor %}
                }
                const floats rescale = rescales[v];
                {% for j in eight %}
                {{ mixed(r, j) }} = MAD({{ mixed(r, j) }}, rescale, sum{{ j }});
                {% endfor %}
            {% endcall %}
            sync();
        }
    }

    // 64 channels at a time turn through local memory, so that a lane has a block of 32 of one query.
    sync();
    for (int round = 0; 64 * round < dims; round++) {
        {{ recall() }}
        const floats inverse = 1.0f / ({% for part in eight %}denominators[{{ part * VECTORS }} + v]{{ " + " if not loop.last }}{% endfor %});
        {% for r in range(ROUNDS if IN_REGISTERS else 1) %}
        {% if IN_REGISTERS %}
        if (round == {{ r }}) {
        {% else %}
        {
            local const floats *own_mixed = mixed + round * 8 * LANES + own_lane;
        {% endif %}
            {% for j in eight %}{{ own_weights(j) }} = {{ mixed(r, j) }} * inverse; {% endfor %}

        }
        {% endfor %}
        sync();
        const int query = own_lane % TOKENS, block = own_lane / TOKENS, channel = 64 * round + 32 * block;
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
