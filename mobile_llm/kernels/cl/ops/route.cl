// Chooses USED of COUNT experts for one token, as ops/experts.py does. Each choice is written as a tile of one row.
// An expert finds its own rank, by counting those that beat it.
{% set VECTORS = -(-COUNT // VECTOR) %}

KERNEL void route(GROUP_IDS global const float *logits, int logits_at, int logits_stride, global const float *bias,
                  global const float *scales, int stored, global int *choices, global float *weights) {
    local floats probabilities[VECTORS], losses[VECTORS];  // a loss is minus the score
    local int chosen[USED];
    logits += logits_at + group_y * logits_stride;
    floats peaks = LOWEST, spoilt = 0.0f;
    for (int i = 0; i < COUNT; i += VECTOR) {
        floats own = load_floats(logits + i);
        own = first_of(COUNT - i, own, LOWEST);
        peaks = max_floats(peaks, own);
        spoilt += own - own;  // a NaN or an infinity must reach the result
    }
    const float peak = largest_of(peaks);
    for (int v = lane; v < VECTORS; v += LANES) {
        floats own = load_floats(logits + v * VECTOR);
        own = {{ "sigmoid(own)" if SIGMOID else "exponential(own - peak)" }};
        probabilities[v] = first_of(COUNT - v * VECTOR, own, 0.0f);
    }
    sync();
    float total = 1.0f;
    {% if not SIGMOID %}
    floats sums = 0.0f;
    for (int v = 0; v < VECTORS; v++) sums += probabilities[v];
    total = sum_of(sums);
    {% endif %}
    for (int v = lane; v < VECTORS; v += LANES) {
        floats own = {{ "-(probabilities[v] / total + load_floats(bias + v * VECTOR))" if BIAS else "-load_floats(logits + v * VECTOR)" }};
        own = finite_or(own, 0.0f);
        own = min_floats(own, (floats)1e38f);
        losses[v] = first_of(COUNT - v * VECTOR, own, 3e38f);
    }
    sync();
    for (int expert = lane; expert < COUNT; expert += LANES) {
        const float loss = ((local float *)losses)[expert];
        int rank = 0;
        for (int v = 0; v < VECTORS && rank < USED; v++) {
            const floats others = losses[v];
            rank += VECTOR - count_reaching(others, loss);
        }
        if (rank >= USED) continue;
        for (int other = 0; other < expert; other++) rank += ((local float *)losses)[other] == loss;
        if (rank < USED) chosen[rank] = expert;
    }
    sync();
    float share = 0.0f;
    for (int rank = 0; rank < USED; rank++) share += ((local float *)probabilities)[chosen[rank]];
    const float divisor = {{ "MAX(share, total * %rf)" % LEAST_TOTAL if NORMALISED else "total" }} + sum_of(spoilt);
    for (int rank = lane; rank < USED; rank += LANES) {
        const int expert = chosen[rank], choice = group_y * USED + rank;
        global int *tile = choices + choice * TILE_WORDS;
        tile[TILE_ROWS] = 1, tile[TILE_FIRST] = choice, tile[TILE_SLOT] = expert % stored, tile[TILE_SOURCE] = group_y;
        weights[choice] = ((local float *)probabilities)[expert] / divisor * scales[expert];
    }
}
