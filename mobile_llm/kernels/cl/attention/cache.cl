// A layer's keys and values, and how new ones get there.
//
// The cache is [page][KV head], and a sequence's page table says which page holds each PAGE of its positions. There are
//     key codes [code][position], value codes [position][code], key scales [block][position], value scales [position][block]
// so a vector runs along positions when scoring, and along a head when mixing. A code is a half (KV_BITS 16), or a
// byte under a half scale for each 32 values, as in Q8_0 and Q4_0. A byte of nibbles holds a value and the one
// VECTOR after it. Heads are padded with zeros to PADDED values.
//
// An ENCODER has no page tables, and keeps halves for one batch only. Each sequence's pages begin at its first token,
// and the last is only as wide as it needs to be.

#define CODE_BYTES (PADDED * KV_BITS / 8)
#define SCALE_BYTES (KV_BITS == 16 ? 0 : PADDED / 16)
#define POSITION_BYTES (2 * (CODE_BYTES + SCALE_BYTES))
#define KEY_SCALES (2 * PAGE * CODE_BYTES)
#define VALUE_SCALES (KEY_SCALES + PAGE * SCALE_BYTES)
#define code_of(i) (KV_BITS == 4 ? (i) / (2 * VECTOR) * VECTOR + (i) % VECTOR : (i))

#define CACHE global uchar *cache, int table_word, int kv_heads, int first_kv_head
#define PASS_CACHE cache, table_word, kv_heads, first_kv_head
#define ROPE global const float *rope, int rope_at, int rope_stride
#define PASS_ROPE rope, rope_at, rope_stride
#define NEW_KV global const float *k, int k_at, int k_stride, global const float *v, int v_at, int v_stride, global const float *k_norm, global const float *v_norm
#define PASS_NEW_KV k, k_at, k_stride, v, v_at, v_stride, k_norm, v_norm

// The last sequence whose first token / `tokens` + `spare` * its own index is at most `index`.
INLINE int find_sequence(global const int *step, int index, int tokens, int spare) {
    int low = 0, high = step[STEP_SEQUENCES];
    while (high - low > 1) {
        int middle = (low + high) >> 1;
        if (sequence_start(middle) / tokens + spare * middle <= index) low = middle;
        else high = middle;
    }
    return low;
}

// What leads to a sequence's pages: its page table, or an encoder's first token.
INLINE int table_of(global const int *step, int token, int table_word) { return ENCODER ? token : token_entry(token, table_word); }

// Where the sequence's page `index` begins, counted in positions.
INLINE uint page_start(global const int *step, int table, int index) {
    return ENCODER ? table + index * PAGE : ((global const ushort *)step)[table + index] * PAGE;
}

INLINE int page_width(int index, int length) { return ENCODER ? MIN(PAGE, length - index * PAGE) : PAGE; }

INLINE uint page_offset(global const int *step, int table, int index, int width, int kv_heads, int head) {
    return (page_start(step, table, index) * kv_heads + head * width) * POSITION_BYTES;
}

// Value i of VECTOR positions, or VECTOR values from i on of one position; unscaled.
INLINE floats load_codes(global const uchar *at, int i) {
    if (KV_BITS == 16) return load_halves(at);
    ints bytes = to_ints(*(global const codes *)at);
    return to_floats(KV_BITS == 8 ? bytes : ((bytes >> (i / VECTOR % 2 * 4)) & 15) - 8);
}

// Value i of the keys from `slot` on. An encoder's rows may begin anywhere.
INLINE floats load_keys(global const uchar *page, int width, int slot, int i) {
    global const uchar *at = page + (code_of(i) * width + slot) * (KV_BITS == 16 ? 2 : 1);
    if (KV_BITS == 16) return load_halves(at);
    return load_codes(at, i) * load_halves(page + KEY_SCALES + (i / 32 * PAGE + slot) * 2);
}

// The values of `slot` from value i on.
INLINE floats load_values(global const uchar *page, int width, int slot, int i) {
    floats values = load_codes(page + (width + slot) * CODE_BYTES + code_of(i) * (KV_BITS == 16 ? 2 : 1), i);
    return KV_BITS == 16 ? values : values * load_half(page + VALUE_SCALES + slot * SCALE_BYTES + i / 32 * 2);
}

INLINE float head_factor(global const float *head, float eps) {
    return 1.0f / root(inner_product(head, head, HEAD_SIZE) / HEAD_SIZE + eps);
}

// The cosine and the sine of a token's pair i. With GIVEN_ROTATION, `rope` has them for each token. Otherwise it is
// Rope.table: a row of each pair's axis, then rows of [cosines, sines], ROPE_STEP for position % ROPE_STEP and one
// for each position / ROPE_STEP. The angle is the sum of those two.
INLINE void rotation_of(float *cosine, float *sine, int i, global const int *step, int token, ROPE) {
#if GIVEN_ROTATION
    rope += rope_at + token * rope_stride;
    *cosine = rope[i], *sine = rope[PAIRS + i];
#else
    uint position = token_entry(token, TOKEN_POSITION) - token_entry(token, TOKEN_ROPE_LAG + (ROPE_AXES ? (int)rope[i] : 0));
    global const float *fine = rope + (1 + position % ROPE_STEP) * 2 * PAIRS;
    global const float *coarse = rope + (1 + ROPE_STEP + position / ROPE_STEP) * 2 * PAIRS;
    *cosine = fine[i] * coarse[i] - fine[PAIRS + i] * coarse[PAIRS + i];
    *sine = fine[PAIRS + i] * coarse[i] + fine[i] * coarse[PAIRS + i];
#endif
}

// Pair i is this value and the one PAIR_DISTANCE after it.
INLINE int pair_start(int i) { return PAIR_DISTANCE == PAIRS ? i : i + i / PAIR_DISTANCE * PAIR_DISTANCE; }

// to = rope(from * factor * weight), by all the lanes.
INLINE void prepare_head(local float *restrict to, global const float *restrict from, float factor, int normed,
                         global const float *restrict weight, int pairs, global const int *step, int token, ROPE) {
    for (int i = lane; i < pairs; i += LANES) {
        int first = pair_start(i), second = first + PAIR_DISTANCE;
        float cosine, sine;
        rotation_of(&cosine, &sine, i, step, token, PASS_ROPE);
        float a = (normed ? from[first] * weight[first] : from[first]) * factor;
        float b = (normed ? from[second] * weight[second] : from[second]) * factor;
        to[first] = a * cosine - b * sine;
        to[second] = a * sine + b * cosine;
    }
    for (int i = 2 * pairs + lane; i < HEAD_SIZE; i += LANES) to[i] = (normed ? from[i] * weight[i] : from[i]) * factor;
    for (int i = HEAD_SIZE + lane; i < PADDED; i += LANES) to[i] = 0.0f;
}

// A few channels of a key are far larger than the rest, and would leave them nothing of 4 bits. So each 32 values of
// keys and queries are rotated by the Walsh-Hadamard matrix, which spreads those out and keeps every score.
INLINE void hadamard(local float *values, int count) {
#if KV_BITS == 4
    for (int apart = 1; apart < 32; apart *= 2) {
        sync();
        for (int pair = lane; pair < count / 2; pair += LANES) {
            int i = pair + (pair & -apart);
            float a = values[i], b = values[i + apart];
            values[i] = (a + b) * 0.70710678f, values[i + apart] = (a - b) * 0.70710678f;
        }
    }
#endif
}

// Writes a prepared head. Codes and scales are `apart` places apart. `work` has room for PADDED floats.
INLINE void encode_head(local const float *head, local floats *work, global uchar *codes_at, global uchar *scales_at, int apart) {
    sync();
#if KV_BITS == 16
    for (int i = lane * VECTOR; i < PADDED; i += LANES * VECTOR) {
        floats value = load_floats(head + i);
        floats held = max_floats(min_floats(value, (floats)65504.0f), (floats)-65504.0f);
        store_halves(held + (value - value), (local ushort *)work + i);
    }
    sync();
    for (int i = lane; i < PADDED; i += LANES) ((global ushort *)codes_at)[i * apart] = ((local const ushort *)work)[i];
#else
    local float *inverses = (local float *)work + PADDED / 2;
    for (int block = lane; block < PADDED / 32; block += LANES) {
        floats high = 0.0f, low = 0.0f, poison = 0.0f;
        for (int i = 0; i < 32; i += VECTOR) {
            floats value = load_floats(head + block * 32 + i);
            high = max_floats(high, value), low = max_floats(low, -value), poison += value - value;
        }
        float above = largest_of(high), below = largest_of(low);
        float d = KV_BITS == 8 ? MAX(above, below) / 127.0f : (above >= below ? above : -below) / -8.0f;
        d = MIN(MAX(d, -65504.0f), 65504.0f);
        inverses[block] = d > 1e-30f || d < -1e-30f ? 1.0f / d : 0.0f;
        local ushort *rounded = (local ushort *)work + block * VECTOR;
        store_halves((floats)(d + sum_of(poison)), rounded);
        ((global ushort *)scales_at)[block * apart] = rounded[0];
    }
    sync();
    for (int i = lane; i < CODE_BYTES; i += LANES) {
        int code = 0;
#pragma unroll
        for (int nibble = 0; nibble < 8 / KV_BITS; nibble++) {
            int own = KV_BITS == 8 ? i : (i / VECTOR * 2 + nibble) * VECTOR + i % VECTOR;
            int level = as_int(head[own] * inverses[own / 32] + 12582912.0f) - 0x4B400000;
            code |= KV_BITS == 8 ? MIN(MAX(level, -127), 127) : MIN(MAX(level + 8, 0), 15) << 4 * nibble;
        }
        codes_at[i * apart] = (uchar)code;
    }
#endif
    sync();
}

// `work` has room for 2 * PADDED floats.
INLINE void store_kv(local floats *work, global const int *step, int head, int token, NEW_KV, ROPE, float eps, CACHE) {
    int sequence = ENCODER ? find_sequence(step, token, 1, 0) : 0, start = ENCODER ? sequence_start(sequence) : token;
    int position = ENCODER ? token - start : token_entry(token, TOKEN_POSITION), slot = position % PAGE;
    int width = page_width(position / PAGE, sequence_end(sequence) - start);
    global uchar *page = cache + page_offset(step, table_of(step, start, table_word), position / PAGE, width, kv_heads, head);
    local float *prepared = (local float *)work + PADDED;
    k += k_at + token * k_stride + (first_kv_head + head) * HEAD_SIZE;
    v += v_at + token * v_stride + (first_kv_head + head) * HEAD_SIZE;
    prepare_head(prepared, k, K_NORM ? head_factor(k, eps) : 1.0f, K_NORM, k_norm, PAIRS, step, token, PASS_ROPE);
    hadamard(prepared, PADDED);
    encode_head(prepared, work, page + slot * (KV_BITS == 16 ? 2 : 1), page + KEY_SCALES + slot * 2, width);
    prepare_head(prepared, v, V_NORM ? head_factor(v, eps) : 1.0f, V_NORM, v_norm, 0, step, token, PASS_ROPE);
    encode_head(prepared, work, page + (width + slot) * CODE_BYTES, page + VALUE_SCALES + slot * SCALE_BYTES, 1);
}
