// A group reads one KV head over one span of the context, once, for HEADS query heads of TOKENS tokens. It goes
// CHUNK positions at a time with a running softmax, and leaves what attention_join.cl needs in `partial`:
// [token][split][query head] records of PADDED unnormalised values, then the peak score and the sum of weights.
// Chunks and spans lie at fixed positions, so a token's result does not depend on the tokens beside it.

#define QUERIES (HEADS * TOKENS)
#define COLUMNS (PADDED / VECTOR)
#define SLICES GREATER(1, LANES / COLUMNS)  // lanes that share a column, and take turns at the positions
// Registers hold sums for TOGETHER queries; a further pass finds the chunk in the cache. The last may be padded.
#define ROOM (CEIL_DIV(QUERIES, TOGETHER) * TOGETHER)
#define EACH_PASS for (int first = 0; first < (ROOM == TOGETHER ? 1 : ROOM + (span & 31)); first += TOGETHER)  // as in gpu/block.cl
#define EACH_QUERY(body) EACH_OF(i, TOGETHER, body)

// Scores of the VECTOR positions from `position` on. Pages are too short for a CPU's own prefetcher, so as the
// vectors of one go by, the lines of `coming` are asked for.
INLINE void score(floats *sums, local const float *queries, global const uchar *page, int position, global const uchar *coming) {
    global const uchar *keys = page + position % PAGE * (KV_BITS == 16 ? 2 : 1);
    EACH_QUERY(sums[i] = 0.0f)
#pragma nounroll
    for (int start = 0; start < PADDED; start += UNROLL) {
        floats d = KV_BITS == 16 ? (floats)1.0f : load_halves(page + KEY_SCALES + (start / 32 * PAGE + position % PAGE) * 2);
#pragma unroll
        for (int j = 0; j < UNROLL; j++) {
            floats key = load_codes(keys + code_of(start + j) * PAGE * (KV_BITS == 16 ? 2 : 1), start + j);
            if (KV_BITS != 16) key *= d;
            if (j == 0) for (int line = 0; line < UNROLL * VECTOR * KV_BITS / 8; line += 64)
                fetch_line(coming + position % PAGE * CODE_BYTES + start * VECTOR * KV_BITS / 8 + line);
            EACH_QUERY(sums[i] = MAD(key, (floats)queries[i * PADDED + start + j], sums[i]))
        }
    }
}

// Adds VECTOR values from `column` on, of every SLICES-th slot of a page.
INLINE void mix_page(floats *sums, local const float *weights, global const uchar *page, int column, int slot, int end,
                     global const uchar *coming) {
    global const uchar *values = page + VALUE_CODES + code_of(column) * (KV_BITS == 16 ? 2 : 1);
    UNROLLED(MIX_UNROLL)
    for (; slot < end; slot += SLICES) {
        floats value = load_codes(values + slot * CODE_BYTES, column);
        fetch_line(coming + (column * PAGE + slot * VECTOR) * KV_BITS / 8);
        if (KV_BITS != 16) value *= load_half(page + VALUE_SCALES + slot * SCALE_BYTES + column / 32 * 2);
        EACH_QUERY(sums[i] = MAD(value, (floats)weights[i * CHUNK + slot], sums[i]))
    }
}

KERNEL void attention(GROUP_IDS global const int *step, global const float *q, int q_at, int q_stride,
                      global const float *q_norm, global const float *q_scales, int period, float cap, NEW_KV, CACHE,
                      int window, int span, int splits, int heads, global float *partial) {
    local floats queries[ROOM * COLUMNS], mixed[SLICES * ROOM * COLUMNS];
    local floats scores[GREATER(ROOM * CHUNK, 2 * PADDED) / VECTOR];
    local float peaks[QUERIES], totals[QUERIES], fades[ROOM];
    int kv_head = group_x / (SHARING / HEADS), head = first_kv_head * SHARING + group_x * HEADS;
    int token = group_y * TOKENS, last = TOKENS == 1 ? 0 : LESSER(TOKENS, step[COUNT] - token) - 1, position = step[POSITION] + token;
    int oldest = GREATER(0, position - window + 1), split = oldest / span + group_z;
    int from = GREATER(oldest, split * span), to = LESSER(position + last + 1, (split + 1) * span);
    if (from >= to) return;
    int first_record = (token * splits + group_z) * heads + head;

#if STORES  // a single token: only the group whose span ends with it reads its key and value
    if (to == position + 1) store_kv(scores, kv_head, token, position, PASS_NEW_KV, PASS_CACHE);
    sync_global();
#endif
    // Query i is head i % HEADS of token i / HEADS. Tokens past the last repeat it.
    q += q_at + token * q_stride + head * HEAD_SIZE;
    for (int i = lane; i < QUERIES; i += LANES) {
        int own = LESSER(i / HEADS, last);
        fades[i] = q_scales[(position + own) / period] * (Q_NORM ? head_factor(q + own * q_stride + i % HEADS * HEAD_SIZE, eps) : 1.0f);
        peaks[i] = -1e30f, totals[i] = 0.0f;
    }
    for (int i = lane; i < SLICES * ROOM * COLUMNS; i += LANES) mixed[i] = 0.0f;
    sync();
#pragma nounroll
    for (int i = 0; i < QUERIES; i++) {
        int own = LESSER(i / HEADS, last);
        prepare_head((local float *)queries + i * PADDED, q + own * q_stride + i % HEADS * HEAD_SIZE, fades[i], Q_NORM,
                     q_norm, PAIRS, turns, position + own);
    }
    spread((local float *)queries, QUERIES * PADDED);

    for (int start = from / CHUNK * CHUNK; start < to; start += CHUNK) {
        int begin = GREATER(from - start, 0), end = LESSER(to - start, CHUNK);
        int first_vector = begin / VECTOR, vectors = CEIL_DIV(end, VECTOR);
        sync();
        for (int v = first_vector + lane; v < vectors; v += LANES) EACH_PASS {
            floats sums[TOGETHER];
            int own = start + v * VECTOR;
            score(sums, (local const float *)queries + first * PADDED, page_of(own, kv_head), own,
                  own / PAGE < (start + end - 1) / PAGE ? page_of(own + PAGE, kv_head) : page_of(start + begin, kv_head) + VALUE_CODES);
            EACH_QUERY(
                ints age = position + (TOKENS == 1 ? 0 : LESSER((int)((uint)(first + i) / HEADS), last)) - own - IOTA;
                if (SOFTCAP && cap != 0.0f) sums[i] = softcap(sums[i], cap);  // branches keep them from sharing the registers
                scores[(first + i) * (CHUNK / VECTOR) + v] = as_words(age) < (uint)window ? sums[i] : (floats)LOWEST)
        }
        sync();
        for (int i = lane; i < QUERIES; i += LANES) {
            floats highest = peaks[i];
            for (int v = first_vector; v < vectors; v++) highest = max_floats(highest, scores[i * (CHUNK / VECTOR) + v]);
            float peak = largest_of(highest);
            fades[i] = exponential((floats)(peaks[i] - peak)).s0;
            peaks[i] = peak;
        }
        sync();
        for (int v = first_vector + lane; v < vectors; v += LANES) {
            UNROLLED(MIX_UNROLL)
            for (int i = 0; i < QUERIES; i++) {
                floats below = scores[i * (CHUNK / VECTOR) + v] - peaks[i];  // a NaN is kept
                scores[i * (CHUNK / VECTOR) + v] = below > -60.0f ? exponential(below) : below < 0.0f ? (floats)0.0f : below;
            }
        }
        sync();
        for (int i = lane; i < QUERIES; i += LANES) {
            floats sum = 0.0f;
            for (int v = first_vector; v < vectors; v++) sum += scores[i * (CHUNK / VECTOR) + v];
            totals[i] = totals[i] * fades[i] + sum_of(sum);
        }
        for (int unit = lane; unit < SLICES * COLUMNS; unit += LANES) EACH_PASS {
            local floats *own = mixed + (unit / COLUMNS * ROOM + first) * COLUMNS + unit % COLUMNS;
            floats sums[TOGETHER];
            EACH_QUERY(sums[i] = own[i * COLUMNS] * fades[first + i])
            for (int page = begin / PAGE * PAGE; page < end; page += PAGE)
                mix_page(sums, (local const float *)scores + first * CHUNK + page, page_of(start + page, kv_head), unit % COLUMNS * VECTOR,
                         GREATER(begin - page, 0) + unit / COLUMNS, LESSER(end - page, PAGE),
                         page_of(start + page + PAGE, kv_head) + (page + PAGE < end ? VALUE_CODES : 0));
            EACH_QUERY(own[i * COLUMNS] = sums[i])
        }
    }

    sync();
    for (int unit = lane; unit < (last + 1) * HEADS * COLUMNS; unit += LANES) {
        int i = unit / COLUMNS;
        floats sum = mixed[unit];
        for (int slice = 1; slice < SLICES; slice++) sum += mixed[slice * ROOM * COLUMNS + unit];
        global float *record = partial + (first_record + i / HEADS * splits * heads + i % HEADS) * PARTIAL;
        store_floats(sum, record + unit % COLUMNS * VECTOR);
        if (unit % COLUMNS == 0) record[PADDED] = peaks[i], record[PADDED + 1] = totals[i];
    }
}
