// ops/route.cl, by one lane, which looks for the best expert that is left USED times.

KERNEL void route(global const float *logits, int logits_at, int logits_stride, global const float *bias,
                  global const float *scales, int stored, global int *choices, global float *weights) {
    const int token = get_group_id(1), first = token * USED;
    if (get_local_id(0) != 0) return;
    logits += logits_at + token * logits_stride;
    float peak = LOWEST, total = {{ "1.0f" if SIGMOID else "0.0f" }}, share = 0.0f, spoilt = 0.0f;
    for (int expert = 0; expert < COUNT; expert++) peak = fmax(peak, logits[expert]), spoilt += logits[expert] - logits[expert];
    {% if not SIGMOID %}
    for (int expert = 0; expert < COUNT; expert++) total += exponential(logits[expert] - peak);
    {% endif %}
    for (int rank = 0; rank < USED; rank++) {
        int best = -1;
        float best_score = 0.0f, best_probability = 0.0f;
        for (int expert = 0; expert < COUNT; expert++) {
            const float probability = {{ "sigmoid(logits[expert])" if SIGMOID else "exponential(logits[expert] - peak) / total" }};
            const float score = {{ "probability + bias[expert]" if BIAS else "logits[expert]" }};
            int taken = 0;
            for (int earlier = 0; earlier < rank; earlier++) taken |= choices[(first + earlier) * TILE_WORDS + TILE_SLOT] == expert;
            if (!taken && (best < 0 || score > best_score)) best = expert, best_score = score, best_probability = probability;
        }
        choices[(first + rank) * TILE_WORDS + TILE_SLOT] = best;
        weights[first + rank] = best_probability * scales[best];
        share += best_probability;
    }
    for (int choice = first; choice < first + USED; choice++) {
        global int *tile = choices + choice * TILE_WORDS;
        tile[TILE_ROWS] = 1, tile[TILE_FIRST] = choice, tile[TILE_SLOT] %= stored, tile[TILE_SOURCE] = token;
        weights[choice] /= {{ "fmax(share, %rf)" % LEAST_TOTAL if NORMALISED else "1.0f" }} + spoilt;
    }
}
