// Attention in prefill on a CPU: one tile of prefill.cl.
{% import "attention/cache.cl" as kv with context %}
{% import "attention/prefill.cl" as prefill with context %}
{% from "results.cl" import emit with context %}
{% include "attention/cpu_softmax.cl" %}
{% include "attention/cpu_products.cl" %}
{% set VECTORS = TOKENS // VECTOR %}

{% if INT8 %}
// One vector of queries against a packed page. Lanes that are not `taking` it keep their sums as they are.
INLINE void attend_to_bytes(floats *mixed, floats *maximum, floats *denominator, const words *query_codes, floats query_scale,
                            ints taking, const uint *page, float cap) {
    floats scores[PAGE], highest = LOWEST;
    query_scale = taking ? query_scale : (floats)0.0f;
#pragma nounroll
    for (int key = 0; key < PAGE; key += 8) {
        ints sums[8];
        EACH_OF(j, 8, sums[j] = SIGNED_VECTORS ? 0 : (int)page[{{ prefill.KEY_BIASES }} + key + j])
        multiply_bytes(sums, query_codes, page, PAGE, key, DIMS / 4);
        floats own[8];
        EACH_OF(j, 8, own[j] = to_floats(sums[j]) * as_float(page[{{ prefill.KEY_SCALES }} + key + j]);
                      {{ "own[j] *= query_scale; own[j] = softcap(own[j], cap);" if SOFTCAP }}
                      scores[key + j] = own[j])
        EACH_OF(j, 4, own[j] = larger(own[j], own[j + 4]))
        highest = larger(highest, larger(larger(own[0], own[1]), larger(own[2], own[3])));
    }
    if (SOFTCAP) query_scale = 1.0f;
    highest *= query_scale;

    // With 23 bits of fraction and read as a float, n + f is 2^n * m, where m = 1 + f. Within 0.2%, 2^f is
    // (m * m + 2.0142) / 2^1.5912.
    words weights[PAGE / 4];
    floats slope = query_scale * 0x1p23f, intercept = (127.0f - 1.5912f + {{ prefill.TOP_WEIGHT }} - highest) * 0x1p23f, totals[2] = {0.0f, 0.0f};
#pragma nounroll
    for (int key = 0; key < PAGE; key += 8) {
        words r[8];
        EACH_OF(j, 8,
            words bits = to_unsigned(MAD(scores[key + j], slope, intercept));
            floats power = as_floats(bits & 0x7F800000u); floats mantissa = as_floats((bits & 0x007FFFFFu) | 0x3F800000u);
            floats weight = MAD(as_floats(bits), mantissa, power * 2.0142f);
            totals[j % 2] += weight;
            r[j] = as_words(weight + {{ prefill.ROUNDER }}))
        store_rows((uint *)(weights + key / 4), VECTOR, 0, join_weights(r), join_weights(r + 4));
    }

    highest = taking ? highest : (floats)LOWEST;
    floats before = *maximum;
    *maximum = max_floats(before, highest);
    floats rescale = power_of_two(before - *maximum), share = power_of_two(highest - *maximum - {{ prefill.TOP_WEIGHT }});
    *denominator = MAD(totals[0] + totals[1], share, *denominator * rescale);
#pragma nounroll
    for (int i = 0; i < DIMS; i += 8) {
        ints sums[8];
        EACH_OF(j, 8, sums[j] = SIGNED_VECTORS ? (int)page[{{ prefill.VALUE_BIASES }} + i + j] : 0)
        multiply_bytes(sums, weights, page + {{ prefill.VALUES }}, PADDED, i, PAGE / 4);
        EACH_OF(j, 8, mixed[i + j] = MAD(to_floats(sums[j]) * as_float(page[{{ prefill.VALUE_SCALES }} + i + j]), share, mixed[i + j] * rescale))
    }
}
{% endif %}

// The softmax weights of one vector of queries for the slots from `begin` to `end`, of which each lane sees those
// from `first` to `last`. Returns the factor for the earlier sums.
INLINE floats weigh_floats(floats *weights, floats *maximum, floats *denominator, const floats *queries, const float *keys,
                           int begin, int end, ints first, ints last, float cap) {
    floats before = *maximum, highest = before, total = 0.0f;
#pragma nounroll
    for (int key = begin / 8 * 8; key < end; key += 8) {
        floats sums[8];
        EACH_OF(j, 8, sums[j] = 0.0f)
        multiply_floats(sums, queries, keys + key, PAGE, 0, DIMS);
        EACH_OF(j, 8,
            floats score = SOFTCAP ? softcap(sums[j], cap) : sums[j];
            weights[key + j] = as_words(key + j - first) <= as_words(last - first) ? score : (floats)LOWEST;
            highest = larger(highest, weights[key + j]))
    }
#pragma unroll 2
    for (int key = begin; key < end; key++) total += weights[key] = power_of_two(weights[key] - highest);
    floats rescale = power_of_two(before - highest);
    *maximum = highest, *denominator = MAD(*denominator, rescale, total);
    return rescale;
}

KERNEL void attention_prefill(GROUP_IDS {{ prefill.ARGUMENTS }}, RESULT) {
    {{ prefill.find_tile() }}
    const int vectors = CEIL_DIV(count, VECTOR);
    floats queries[VECTORS][PADDED], mixed[VECTORS][PADDED], maxima[VECTORS], denominators[VECTORS];
    floats widened[PAGE * PADDED / VECTOR];  // a page's keys or values, or a few heads on their way in or out
    float *rows = (float *)widened;
    ints firsts[VECTORS], lasts[VECTORS];  // the positions that each query sees

    // Lanes past the last query hold zeros, at its position.
    for (int i = 0; i < vectors * VECTOR; i++) {
        int position = from + MIN(i, count - 1);
        ((int *)firsts)[i] = MAX(position - behind, 0), ((int *)lasts)[i] = {{ prefill.last_seen("position") }};
        if (i >= count) {
            for (int d = 0; d < PADDED; d += VECTOR) widened[(i % 8 * PADDED + d) / VECTOR] = 0.0f;
        } else {
            {{ kv.prepare_query("rows + i % 8 * PADDED", "origin + position", "head") }}
            {{ kv.hadamard("rows + i % 8 * PADDED", PADDED) }}
        }
        for (int d = 0; i % 8 == 7 && d < DIMS; d += 8) transpose((float *)(queries[i / VECTOR] + d) + i % VECTOR - 7, VECTOR, rows + d, PADDED);
    }

{% if INT8 %}
    words query_codes[VECTORS][DIMS / 4];
    floats query_scales[VECTORS];
    int quantized = 0;
{% endif %}
    for (int v = 0; v < vectors; v++) {
        maxima[v] = NO_SCORE, denominators[v] = 0.0f;
        for (int d = 0; d < PADDED; d++) mixed[v][d] = 0.0f;
    }

    int oldest = firsts[0][0], newest = lasts[vectors - 1][VECTOR - 1];
    for (int index = oldest / PAGE; index <= newest / PAGE; index++) {
        ints in_floats[VECTORS];  // the queries that have yet to read this page
        int wanted[VECTORS], any_wanted = 0;
        for (int v = 0; v < vectors; v++) in_floats[v] = -1, wanted[v] = 1;
{% if INT8 %}
        if ({{ prefill.is_packed() }}) {
            for (; quantized < vectors; quantized++) {
                ints unused;
                for (int d = 0; d < DIMS; d++) widened[d] = queries[quantized][d];
                spread_channels(widened);
                query_scales[quantized] = quantize_lanes((uint *)query_codes[quantized], VECTOR, 0, widened, DIMS, SIGNED_VECTORS, &unused) * (1.0f / SPREAD);
            }
            const uint *page = packed + {{ prefill.packed_at("index", "kv_head") }};
            const uint *next = packed + {{ prefill.packed_at("MIN(index + 1, newest / PAGE)", "kv_head") }};
            for (int v = 0; v < vectors; v++) {
                for (int word = v * 16; word < PACKED_WORDS; word += 16 * vectors) fetch_line(next + word);
                ints taking = as_words(query_scales[v]) < page[{{ prefill.SCALE_LIMIT }}];
                int takers = -int_sum_of(taking);
                if (takers) attend_to_bytes(mixed[v], maxima + v, denominators + v, query_codes[v], query_scales[v], taking, page, cap);
                in_floats[v] = ~taking, wanted[v] = takers < VECTOR;
            }
        }
{% endif %}
        int start = index * PAGE, begins[VECTORS], ends[VECTORS];  // the slots that any of a vector's queries sees
        for (int v = 0; v < vectors; v++) {
            begins[v] = MAX(firsts[v][0] - start, 0), ends[v] = MIN(lasts[v][VECTOR - 1] + 1 - start, PAGE);
            any_wanted |= wanted[v] &= begins[v] < ends[v];
        }
        if (!any_wanted) continue;

        int width = {{ kv.page_width("index", "length") }}, end = MIN(newest + 1 - start, PAGE);
        const uchar *page = {{ kv.page("index", "kv_head", "width") }};
        floats weights[VECTORS][PAGE], rescale[VECTORS];
        for (int d = 0; d < DIMS; d++)
            for (int slot = 0; slot < end; slot += VECTOR) {
                {{ kv.load_keys("keys", "page", "slot", "d", "width") }}
                widened[(d * PAGE + slot) / VECTOR] = keys;
            }
        for (int v = 0; v < vectors; v++) {
            ints first = in_floats[v] ? firsts[v] - start : (ints)-1, last = in_floats[v] ? lasts[v] - start : (ints)-1;
            if (wanted[v]) rescale[v] = weigh_floats(weights[v], maxima + v, denominators + v, queries[v], rows, begins[v], ends[v], first, last, cap);
        }
        for (int slot = 0; slot < end; slot++)
            for (int d = 0; d < DIMS; d += VECTOR) {
                {{ kv.load_values("values", "page", "slot", "d", "width") }}
                widened[(slot * PADDED + d) / VECTOR] = values;
            }
        for (int v = 0; v < vectors; v++) {
#pragma nounroll
            for (int d = 0; wanted[v] && d < DIMS; d += 8) {
                floats sums[8];
                EACH_OF(j, 8, sums[j] = mixed[v][d + j] * rescale[v])
                multiply_floats(sums, weights[v], rows + d, PADDED, begins[v], ends[v]);
                EACH_OF(j, 8, mixed[v][d + j] = sums[j])
            }
        }
    }

    for (int i = 0; i < count; i++) {
        for (int d = 0; i % 8 == 0 && d < PADDED; d += 8) transpose(rows + d, PADDED, (float *)(mixed[i / VECTOR] + d) + i % VECTOR, VECTOR);
        float inverse = 1.0f / ((float *)denominators)[i];
        for (int d = 0; d < HEAD_SIZE; d += 32) {
            floats values[PER_BLOCK];
            EACH_OF(j, PER_BLOCK, values[j] = widened[(i % 8 * PADDED + d) / VECTOR + j] * inverse)
            {{ emit(FORMS, "values", "origin + from + i", "head * HEAD_SIZE + d", "MIN(HEAD_SIZE - d, 32)" if HEAD_SIZE % 32 else 32) }}
        }
    }
}
