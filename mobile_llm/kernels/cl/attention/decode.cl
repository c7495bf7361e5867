// Flash attention. A group reads one KV head over one KV split, once, for HEADS query heads of a tile of TOKENS tokens
// of one sequence. It goes CHUNK positions at a time with an online softmax, and leaves in `partial`, for each
// [token][split][query head], PADDED unnormalised values, then the softmax's maximum and its denominator.
// Chunks and splits lie at fixed positions, so a token's result does not depend on the tokens beside it.

#define QUERIES (HEADS * TOKENS)
#define COLUMNS (PADDED / VECTOR)
#define SLICES MAX(1, LANES / COLUMNS)  // lanes that share a column, and take turns at the positions
// Registers hold sums for TOGETHER queries; a further pass finds the chunk in the cache. The last may be padded.
#define ROOM (CEIL_DIV(QUERIES, TOGETHER) * TOGETHER)
#define EACH_PASS for (int first = 0; first < (ROOM == TOGETHER ? 1 : ROOM + (split_size & 31)); first += TOGETHER)  // as in gpu/block.cl
#define page_of(table, position, head) (cache + page_offset(step, table, (position) / PAGE, PAGE, kv_heads, head))
#define VALUE_CODES (PAGE * CODE_BYTES)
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

// A slice takes the same slots wherever the window begins, which keeps the order of each token's sums.
#define first_slot(begin, slice) ((begin) + (int)((uint)((slice) + (SLICES - 1) * (begin)) % SLICES))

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
                      global const float *q_norm, global const float *q_scales, int period, float cap, ROPE, float eps, CACHE,
                      NEW_KV, int window, int split_size, int splits, int heads, global float *partial) {
    local floats queries[ROOM * COLUMNS], mixed[SLICES * ROOM * COLUMNS];
    local floats scores[MAX(ROOM * CHUNK, 2 * PADDED) / VECTOR];
    local float maxima[QUERIES], denominators[QUERIES], rescale[ROOM];
    int kv_head = group_x / (SHARING / HEADS), head = first_kv_head * SHARING + group_x * HEADS;
    int token = group_y, last = 0;  // the tile's first token, and how many follow it
#if TOKENS > 1
    int tile = group_y;
    for (int sequence = 0; sequence < step[STEP_SEQUENCES] && tile >= 0; sequence++) {
        int start = sequence_start(sequence), count = sequence_end(sequence) - start;
        token = start + tile * TOKENS, last = MIN(TOKENS, count - tile * TOKENS) - 1;
        tile -= CEIL_DIV(count, TOKENS);
    }
    if (last < 0) return;
#endif
    int position = token_entry(token, TOKEN_POSITION), table = token_entry(token, table_word);
    int oldest = MAX(0, position - window + 1), split = oldest / split_size + group_z;
    int from = MAX(oldest, split * split_size), to = MIN(position + last + 1, (split + 1) * split_size);
    if (from >= to) return;
    int first_partial = (token * splits + group_z) * heads + head;

#if STORES  // a single token: only the group whose split ends with it reads its key and value
    if (to == position + 1) store_kv(scores, step, kv_head, token, PASS_NEW_KV, PASS_ROPE, eps, PASS_CACHE);
    sync_global();
#endif
    // Query i is head i % HEADS of token i / HEADS. Tokens past the last repeat it.
    q += q_at + token * q_stride + head * HEAD_SIZE;
    for (int i = lane; i < QUERIES; i += LANES) {
        int own = MIN(i / HEADS, last);
        rescale[i] = q_scales[(position + own) / period] * (Q_NORM ? head_factor(q + own * q_stride + i % HEADS * HEAD_SIZE, eps) : 1.0f);
        maxima[i] = -1e30f, denominators[i] = 0.0f;
    }
    for (int i = lane; i < SLICES * ROOM * COLUMNS; i += LANES) mixed[i] = 0.0f;
    sync();
#pragma nounroll
    for (int i = 0; i < QUERIES; i++) {
        int own = MIN(i / HEADS, last);
        prepare_head((local float *)queries + i * PADDED, q + own * q_stride + i % HEADS * HEAD_SIZE, rescale[i], Q_NORM,
                     q_norm, PAIRS, step, token + own, PASS_ROPE);
    }
    hadamard((local float *)queries, QUERIES * PADDED);

    for (int start = from / CHUNK * CHUNK; start < to; start += CHUNK) {
        int begin = MAX(from - start, 0), end = MIN(to - start, CHUNK);
        int first_vector = begin / VECTOR, vectors = CEIL_DIV(end, VECTOR);
        sync();
        for (int v = first_vector + lane; v < vectors; v += LANES) EACH_PASS {
            floats sums[TOGETHER];
            int own = start + v * VECTOR;
            score(sums, (local const float *)queries + first * PADDED, page_of(table, own, kv_head), own,
                  own / PAGE < (start + end - 1) / PAGE ? page_of(table, own + PAGE, kv_head) : page_of(table, start + begin, kv_head) + VALUE_CODES);
            EACH_QUERY(
                ints age = position + (TOKENS == 1 ? 0 : MIN((int)((uint)(first + i) / HEADS), last)) - own - IOTA;
                if (SOFTCAP && cap != 0.0f) sums[i] = softcap(sums[i], cap);  // branches keep them from sharing the registers
                scores[(first + i) * (CHUNK / VECTOR) + v] = as_words(age) < (uint)window ? sums[i] : (floats)LOWEST)
        }
        sync();
        for (int i = lane; i < QUERIES; i += LANES) {
            floats highest = maxima[i];
            for (int v = first_vector; v < vectors; v++) highest = max_floats(highest, scores[i * (CHUNK / VECTOR) + v]);
            float maximum = largest_of(highest);
            rescale[i] = exponential((floats)(maxima[i] - maximum)).s0;
            maxima[i] = maximum;
        }
        sync();
        for (int v = first_vector + lane; v < vectors; v += LANES) {
            UNROLLED(MIX_UNROLL)
            for (int i = 0; i < QUERIES; i++) {
                floats below = scores[i * (CHUNK / VECTOR) + v] - maxima[i];  // a NaN is kept
                scores[i * (CHUNK / VECTOR) + v] = below > -60.0f ? exponential(below) : below < 0.0f ? (floats)0.0f : below;
            }
        }
        sync();
        for (int i = lane; i < QUERIES; i += LANES) {
            floats sum = 0.0f;
            for (int v = first_vector; v < vectors; v++) sum += scores[i * (CHUNK / VECTOR) + v];
            denominators[i] = denominators[i] * rescale[i] + sum_of(sum);
        }
        for (int unit = lane; unit < SLICES * COLUMNS; unit += LANES) EACH_PASS {
            local floats *own = mixed + (unit / COLUMNS * ROOM + first) * COLUMNS + unit % COLUMNS;
            floats sums[TOGETHER];
            EACH_QUERY(sums[i] = own[i * COLUMNS] * rescale[first + i])
            for (int page = begin / PAGE * PAGE; page < end; page += PAGE)
                mix_page(sums, (local const float *)scores + first * CHUNK + page, page_of(table, start + page, kv_head), unit % COLUMNS * VECTOR,
                         first_slot(MAX(begin - page, 0), unit / COLUMNS), MIN(end - page, PAGE),
                         page_of(table, start + page + PAGE, kv_head) + (page + PAGE < end ? VALUE_CODES : 0));
            EACH_QUERY(own[i * COLUMNS] = sums[i])
        }
    }

    sync();
    for (int unit = lane; unit < (last + 1) * HEADS * COLUMNS; unit += LANES) {
        int i = unit / COLUMNS;
        floats sum = mixed[unit];
        for (int slice = 1; slice < SLICES; slice++) sum += mixed[slice * ROOM * COLUMNS + unit];
        global float *result = partial + (first_partial + i / HEADS * splits * heads + i % HEADS) * PARTIAL;
        store_floats(sum, result + unit % COLUMNS * VECTOR);
        if (unit % COLUMNS == 0) result[PADDED] = maxima[i], result[PADDED + 1] = denominators[i];
    }
}
