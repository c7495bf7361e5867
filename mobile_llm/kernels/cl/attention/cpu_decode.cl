// Decode attention on a CPU: one group of decode.cl. A vector runs along positions when scoring, and along a head when
// mixing. Pages are too short for a CPU's own prefetcher, so as one goes by, the lines of the next are asked for.
{% import "attention/cache.cl" as kv with context %}
{% import "attention/decode.cl" as decode with context %}
{% include "attention/cpu_softmax.cl" %}
{% set VECTORS = CHUNK // VECTOR %}
{% set VALUE_CODES = PAGE * kv.CODE_BYTES %}

{% macro fetch_ahead(vectors) %}
{% for line in range(0, vectors * VECTOR * KV_BITS // 8, 64) %}
fetch_line(coming + {{ line }});
{% endfor %}
coming += {{ vectors * VECTOR * KV_BITS // 8 }};
{% endmacro %}

KERNEL void attention(GROUP_IDS {{ decode.ARGUMENTS }}) {
    {{ decode.find_work() }}
    floats queries[HEADS * TOKENS][PADDED / VECTOR], mixed[HEADS * TOKENS][PADDED / VECTOR], scores[HEADS * TOKENS][VECTORS];
    float maxima[HEADS * TOKENS], denominators[HEADS * TOKENS], work[{{ kv.WORK_FLOATS }}];
    const float *query_values = (float *)queries;
    {{ decode.store_own("work") }}
    const int count = (last + 1) * HEADS, rounded = HEADS << (last > 0) + (last > 1) + (last > 3);
    for (int i = 0; i < rounded; i++) {
        const int own = token + MIN(i / HEADS, last), own_head = head + MIN(i % HEADS, last_head);
        {{ kv.prepare_query("(float *)queries[i]", "own", "own_head") }}
        {{ kv.hadamard("(float *)queries[i]", PADDED) }}
        maxima[i] = NO_SCORE, denominators[i] = 0.0f;
        for (int v = 0; v < PADDED / VECTOR; v++) mixed[i][v] = 0.0f;
    }

    for (int start = first_chunk * CHUNK; start < to; start += splits * CHUNK) {
        const int begin = MAX(from - start, 0), end = MIN(to - start, CHUNK);
        const int first_page = (start + begin) / PAGE, last_page = (start + end - 1) / PAGE;
        const uchar *first_keys = {{ kv.page("first_page", "kv_head") }};
        // After this chunk comes the group's next, or else this one for the next KV head.
        const uchar *later_keys = start + splits * CHUNK < to ? {{ kv.page("(start + splits * CHUNK) / PAGE", "kv_head") }} : first_keys + {{ PAGE * kv.POSITION_BYTES }};

        // The fewer the queries, the more vectors are in flight. Each sum keeps its order.
        for (int index = first_page; index <= last_page; index++) {
            const uchar *page = {{ kv.page("index", "kv_head") }};
            const uchar *coming = index < last_page ? {{ kv.page("index + 1", "kv_head") }} : first_keys + VALUE_CODES;
            {% for queries, wide, _ in VARIANTS %}
            for (int slot = 0; rounded == {{ queries }} && slot < MIN(to - index * PAGE, PAGE); slot += {{ wide * VECTOR }}) {
                floats sums[{{ queries }}][{{ wide }}];
                EACH_OF(i, {{ queries }}, EACH_OF(w, {{ wide }}, sums[i][w] = 0.0f))
                #pragma unroll 2
                for (int d = 0; d < DIMS; d++) {
                    {{ fetch_ahead(wide) }}
                    {% for w in range(wide) %}
                    {{ kv.load_keys("keys%d" % w, "page", "slot + %d" % (w * VECTOR), "d") }}
                    EACH_OF(i, {{ queries }}, sums[i][{{ w }}] = MAD(keys{{ w }}, (floats)query_values[i * PADDED + d], sums[i][{{ w }}]))
                    {% endfor %}
                }
                EACH_OF(i, {{ queries }}, EACH_OF(w, {{ wide }}, scores[i][(index * PAGE + slot - start) / VECTOR + w] = sums[i][w]))
            }
            {% endfor %}
        }

        const int first_vector = begin / VECTOR, vectors = CEIL_DIV(end, VECTOR);
        for (int i = 0; i < count; i++) {
            floats highest = maxima[i], total = 0.0f;
            for (int v = first_vector; v < vectors; v++) {
                const ints age = position + i / HEADS - start - v * VECTOR - IOTA;
                scores[i][v] = as_words(age) <= (uint)behind ? {{ "softcap(scores[i][v], cap)" if SOFTCAP else "scores[i][v]" }} : (floats)LOWEST;
                highest = larger(highest, scores[i][v]);
            }
            const float maximum = largest_of(highest), rescale = power_of_two((floats)(maxima[i] - maximum)).s0;
            for (int v = first_vector; v < vectors; v++) total += scores[i][v] = power_of_two(scores[i][v] - maximum);
            maxima[i] = maximum, denominators[i] = denominators[i] * rescale + sum_of(total);
            for (int v = 0; v < PADDED / VECTOR; v++) mixed[i][v] *= rescale;
        }

        for (int index = first_page; index <= last_page; index++) {
            const uchar *page = {{ kv.page("index", "kv_head") }};
            const uchar *coming = index < last_page ? {{ kv.page("index + 1", "kv_head") }} + VALUE_CODES : later_keys;
            const float *weights = (float *)scores + index * PAGE - start;
            const int first_slot = MAX(from - index * PAGE, 0), slots = MIN(to - index * PAGE, PAGE);
            {% for queries, _, wide in VARIANTS %}
            for (int v = 0; rounded == {{ queries }} && v < CEIL_DIV(DIMS, VECTOR); v += {{ wide }}) {
                floats sums[{{ queries }}][{{ wide }}];
                EACH_OF(i, {{ queries }}, EACH_OF(w, {{ wide }}, sums[i][w] = mixed[i][v + w]))
                #pragma unroll 2
                for (int slot = first_slot; slot < slots; slot++) {
                    {{ fetch_ahead(wide) }}
                    {% for w in range(wide) %}
                    {{ kv.load_values("values%d" % w, "page", "slot", "(v + %d) * VECTOR" % w) }}
                    EACH_OF(i, {{ queries }}, sums[i][{{ w }}] = MAD(values{{ w }}, (floats)weights[i * CHUNK + slot], sums[i][{{ w }}]))
                    {% endfor %}
                }
                EACH_OF(i, {{ queries }}, EACH_OF(w, {{ wide }}, mixed[i][v + w] = sums[i][w]))
            }
            {% endfor %}
        }
    }

    for (int i = 0; i < count; i++) {
        if (i % HEADS > last_head) continue;
        float *result = {{ decode.result_of("i") }};
        for (int v = 0; v < PADDED / VECTOR; v++) store_floats(mixed[i][v], result + v * VECTOR);
        result[PADDED] = maxima[i], result[PADDED + 1] = denominators[i];
    }
}
