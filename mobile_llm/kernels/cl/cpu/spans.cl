// Activations in spans and weights in strips, for the products of widening.py, which has the layout of the former.

typedef struct { int column; float value; } Outlier;  // the first of a list has their number as its column

// `room` is the number of tokens that the buffer is laid out for.
#define tile_of(spans, room, span, token) ((char *)(spans) + ((span) * CEIL_DIV(room, TILE_TOKENS) + (token) / TILE_TOKENS) * (long)TILE_BYTES)
#define tile_scales(tile) ((float *)((tile) + TILE_TOKENS * SPAN))
#define tile_sums(tile) ((int *)tile_scales(tile) + TILE_TOKENS)
#define outliers_of(spans, room, cols, token) ((Outlier *)tile_of(spans, room, CEIL_DIV(cols, SPAN), 0) \
    + (token) * ((cols) / LEAST_OUTLIER_RATIO + 2))

// VECTOR rows of one span as int8. The instruction set's file orders the bytes and scales, and has these functions:
//     store_run(strip, run, first, second)    8 columns, as two words of 4
//     store_scales(strip, scales)
//     prepare_tokens(tokens, tile)            what multiply_strip needs besides the tile's codes
//     multiply_strip(sums, strip, tile, tokens, blocks)    adds `blocks` times 32 columns to TILE_TOKENS vectors
//     token_sums(sums, token)                 one token's rows among those vectors
//     widener_for(ratio, offset), widen_word(bytes, widener)    each byte becomes bits 8 to 15 of byte * ratio + offset
typedef struct {
    words codes[SPAN / 4];
    floats scales[4];
    long sums_at;  // among a tile's
} Strip;

typedef VECTOR_OF(ulong, VECTOR / 8) runs;  // of 8 codes

// The `share`-th run of this many cache lines, for the L2 cache.
#define fetch_lines(from, share, lines) EACH_OF(line, lines, __builtin_prefetch((const char *)(from) + 64 * ((share) * (lines) + line), 0, 2))
