// Decode attention on a GPU: one group of decode.cl.
//
// A phone's contexts are a few hundred to a few thousand positions, so a group often has one chunk, and its time is
// the length of its chain of loads. The group is therefore wide. In scoring, a lane has 4 positions and one of
// KEY_SLICES runs of the head; in mixing, 4 values of the head and every VALUE_SLICES-th position. Both keep their
// sums for all the queries in registers, and local memory adds the slices. Unless IN_REGISTERS, the mixed values wait
// there between chunks.
{% import "attention/cache.cl" as kv with context %}
{% import "attention/decode.cl" as decode with context %}
{% from "attention/gpu_softmax.cl" import capped, power_of_two, raise %}
{% set QUERIES = HEADS * TOKENS %}
{% set VECTORS = CHUNK // 4 %}
{% set COLUMNS = PADDED // 4 %}
{% set rounds = range(-(-COLUMNS // LANES)) %}
{% set each_query = range(QUERIES) %}
{% macro kept(r, i) %}{{ "kept%d_%d" % (r, i) if IN_REGISTERS else "kept[%d + lane]" % ((r * QUERIES + i) * LANES) }}{% endmacro %}

KERNEL void attention({{ decode.ARGUMENTS }}, int padded) {
    const int run = padded / KEY_SLICES;  // of an argument, so that no compiler unrolls its loop past the registers
    local floats queries[QUERIES * COLUMNS], weights[QUERIES * VECTORS];
    local floats slices[{{ [QUERIES * KEY_SLICES * VECTORS, QUERIES * VALUE_SLICES * COLUMNS, kv.WORK_FLOATS // 4 + 1] | max }}];
    local floats peaks[QUERIES * VECTORS / 4], denominators[QUERIES * VECTORS / 4];  // a float for each vector of scores
    local float maxima[QUERIES], earlier_maxima[QUERIES], rescale[QUERIES];
    {% if not IN_REGISTERS %}
    local floats kept[{{ rounds | length * QUERIES * LANES }}];
    {% endif %}
    {{ decode.find_work() }}

    {% set row_lanes = [LANES, 32] | min %}
    for (int i = lane / {{ row_lanes }}; i < QUERIES; i += {{ LANES // row_lanes }}) {
        const int own = token + MIN(i / HEADS, last), own_head = head + MIN(i % HEADS, last_head);
        {{ kv.prepare_query("(local float *)queries + i * PADDED", "own", "own_head", own="lane %% %d" % row_lanes, lanes=row_lanes) }}
    }
    for (int i = lane; i < QUERIES * VECTORS; i += LANES) ((local float *)denominators)[i] = 0.0f, maxima[i / VECTORS] = NO_SCORE;
    {{ kv.hadamard("(local float *)queries", "QUERIES * PADDED") }}
    {{ decode.store_own("((local float *)slices)") }}
    sync_global();

    {% for r in rounds if IN_REGISTERS %}
    floats {% for i in each_query %}{{ kept(r, i) }} = 0.0f{{ ";" if loop.last else "," }} {% endfor %}

    {% endfor %}
    {% if not IN_REGISTERS %}
    for (int i = lane; i < QUERIES * CEIL_DIV(padded, 4 * LANES) * LANES; i += LANES) kept[i] = 0.0f;
    {% endif %}
    for (int start = first_chunk * CHUNK; start < to; start += splits * CHUNK) {
        const int begin = MAX(from - start, 0), end = MIN(to - start, CHUNK);

        // Each slice's part of the scores.
        for (int unit = lane; unit < KEY_SLICES * VECTORS; unit += LANES) {
            const int slice = (uint)unit / VECTORS, first = (uint)unit % VECTORS * 4, slot = first & (PAGE - 1);
            if (first + 3 < begin || first >= end) continue;
            global const uchar *page = {{ kv.page("(uint)(start + first) / PAGE", "kv_head") }};
            floats {% for i in each_query %}sum{{ i }} = 0.0f{{ ";" if loop.last else "," }} {% endfor %}

            for (int d = slice * run; d < (slice + 1) * run; d += KEYS_AHEAD) {
                {% for four in range(0, KEYS_AHEAD, 4) %}
                {% for j in range(four, four + 4) %}
                {{ kv.load_keys("keys%d" % j, "page", "slot", "d + %d" % j) }}
                {% endfor %}
                {% for i in each_query %}
                const floats query{{ i }}_{{ four }} = queries[{{ i * COLUMNS + four // 4 }} + (d >> 2)];
                {% for c in "xyzw" %}
                sum{{ i }} = MAD(keys{{ four + loop.index0 }}, (floats)query{{ i }}_{{ four }}.{{ c }}, sum{{ i }});
                {% endfor %}
                {% endfor %}
                {% endfor %}
            }
            {% for i in each_query %}
            slices[{{ i * KEY_SLICES * VECTORS }} + unit] = sum{{ i }};
            {% endfor %}
        }
        sync();

        // Whole scores, masked.
        for (int unit = lane; unit < QUERIES * VECTORS; unit += LANES) {
            const int i = (uint)unit / VECTORS, v = (uint)unit % VECTORS, age = position + MIN(i / HEADS, last) - start - 4 * v;
            local const floats *parts = slices + i * KEY_SLICES * VECTORS + v;
            floats scores = {% for slice in range(KEY_SLICES) %}parts[{{ slice * VECTORS }}]{{ ";" if loop.last else " + " }}{% endfor %}

            {% if SOFTCAP %}
            scores = {{ capped("scores") }};
            {% endif %}
            {% for c in "xyzw" %}
            scores.{{ c }} = (uint)(age - {{ loop.index0 }}) <= (uint)behind ? scores.{{ c }} : LOWEST;
            {% endfor %}
            weights[unit] = scores;
            ((local float *)peaks)[unit] = largest_of(scores);
            if (v == 0) earlier_maxima[i] = maxima[i];
        }
        sync();

        // The online softmax.
        for (int unit = lane; unit < QUERIES * VECTORS; unit += LANES) {
            const int i = (uint)unit / VECTORS;
            floats highest = earlier_maxima[i];
            for (int v = 0; v < VECTORS / 4; v++) highest = fmax(highest, peaks[i * (VECTORS / 4) + v]);
            const float maximum = largest_of(highest), fall = earlier_maxima[i] - maximum, factor = {{ power_of_two("fall") }};
            floats own = weights[unit] - maximum;
            {{ raise("own") }}
            weights[unit] = own;
            ((local float *)denominators)[unit] = ((local float *)denominators)[unit] * factor + sum_of(own);
            if ((uint)unit % VECTORS == 0) maxima[i] = maximum, rescale[i] = factor;
        }
        sync();

        // A slice takes the same positions wherever the window begins, which keeps the order of each token's sums.
        {% for r in rounds %}
        if ({{ r * LANES }} + lane < VALUE_SLICES * COLUMNS) {
            const int slice = (uint)lane / COLUMNS, column = ({{ r * LANES }} + (uint)lane % COLUMNS) * 4;
            {% for i in each_query %}
            floats mixed{{ i }} = {{ kept(r, i) }} * rescale[{{ i }}];
            {% endfor %}
            for (int first = begin & -PAGE; first < end; first += PAGE) {
                global const uchar *page = {{ kv.page("(uint)(start + first) / PAGE", "kv_head") }};
                local const float *own = (local const float *)weights + first;
                const int lowest = MAX(begin - first, 0), slots = MIN(end - first, PAGE);
                int slot = lowest + ((slice - lowest) & (VALUE_SLICES - 1));
                {% for ahead in (VALUES_AHEAD, 1) %}
                for (; slot + {{ (ahead - 1) * VALUE_SLICES }} < slots; slot += {{ ahead * VALUE_SLICES }}) {
                    {% for j in range(ahead) %}
                    {{ kv.load_values("values%d" % j, "page", "slot + %d" % (j * VALUE_SLICES), "column") }}
                    {% for i in each_query %}
                    mixed{{ i }} = MAD(values{{ j }}, (floats)own[{{ i * CHUNK + j * VALUE_SLICES }} + slot], mixed{{ i }});
                    {% endfor %}
                    {% endfor %}
                }
                {% endfor %}
            }
            {% for i in each_query %}
            {{ kept(r, i) }} = mixed{{ i }};
            {% endfor %}
        }
        {% endfor %}
    }

    {% for r in rounds %}
    if ({{ r * LANES }} + lane < VALUE_SLICES * COLUMNS) {
        {% for i in each_query %}
        slices[{{ i * VALUE_SLICES * COLUMNS + r * LANES }} + lane] = {{ kept(r, i) }};
        {% endfor %}
    }
    {% endfor %}
    sync();
    for (int unit = lane; unit < (last + 1) * HEADS * COLUMNS; unit += LANES) {
        const int i = (uint)unit / COLUMNS, column = (uint)unit % COLUMNS;
        if (i % HEADS > last_head) continue;
        local const floats *parts = slices + i * VALUE_SLICES * COLUMNS + column;
        global float *result = {{ decode.result_of("i") }};
        ((global floats *)result)[column] = {% for slice in range(VALUE_SLICES) %}parts[{{ slice * COLUMNS }}]{{ ";" if loop.last else " + " }}{% endfor %}

        if (column == 0) {
            floats total = 0.0f;
            for (int v = 0; v < VECTORS / 4; v++) total += denominators[i * (VECTORS / 4) + v];
            result[PADDED] = maxima[i], result[PADDED + 1] = sum_of(total);
        }
    }
}
