// The functions of spans.cl for VNNI: VECTOR rows times 8 tokens. The weights have 128 added, as vpdpbusd wants.

typedef VECTOR_OF(ushort, 2 * VECTOR) halfwords;
typedef struct { halfwords ratio, offset; } Widener;

INLINE halfwords low_half_twice(words x) { return __builtin_astype((x & 0xFFFFu) | x << 16, halfwords); }
INLINE Widener widener_for(words ratio, words offset) { return (Widener){low_half_twice(ratio), low_half_twice(offset)}; }

INLINE words widen_word(words bytes, const Widener *by) {
    halfwords pairs = __builtin_astype(bytes, halfwords);
    halfwords even = (pairs & (ushort)255) * by->ratio + by->offset, odd = (pairs >> (ushort)8) * by->ratio + by->offset;
    return as_words(even >> (ushort)8) | (as_words(odd) & 0xFF00FF00u);
}

INLINE void store_run(Strip *strip, int run, words first, words second) { strip->codes[2 * run] = first, strip->codes[2 * run + 1] = second; }
INLINE void store_scales(Strip *strip, floats scales) { strip->scales[0] = scales; }
INLINE floats token_sums(const floats *sums, int token) { return sums[token]; }

typedef struct { int starts[TILE_TOKENS]; } Tokens;

INLINE void prepare_tokens(Tokens *tokens, const char *tile) { EACH_OF(t, TILE_TOKENS, tokens->starts[t] = -128 * tile_sums(tile)[t]) }

INLINE void multiply_strip(floats *sums, const Strip *strip, const char *tile, const Tokens *tokens, int blocks) {
    ints products[TILE_TOKENS];
    EACH_OF(t, TILE_TOKENS, products[t] = tokens->starts[t])
    const words *w = strip->codes;
    const float *scales = tile_scales(tile);
#pragma nounroll
    for (const uint *x = (const uint *)tile; w < strip->codes + 8 * blocks; w += 2, x += 2 * TILE_TOKENS) {
        if (VECTOR > 8) fetch_line((const char *)x + TILE_BYTES);
        EACH_OF(j, 2, EACH_OF(t, TILE_TOKENS, products[t] = dot_rows(w[j], x[2 * t + j], products[t])))
    }
    EACH_OF(t, TILE_TOKENS, sums[t] = MAD(to_floats(products[t]) * strip->scales[0], (floats)scales[t], sums[t]))
}
