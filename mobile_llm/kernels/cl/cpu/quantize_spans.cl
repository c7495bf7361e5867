// A tile of tokens, from floats to int8 spans and lists of outliers.

INLINE ints magnitude_bits(floats x) { return as_ints(x) & 0x7FFFFFFF; }  // as integers, a NaN is the largest

// Lists the values above the limit, and leaves zeros for them in `rest`.
KERNEL int set_apart(float *rest, const float *x, int first, int width, float limit, Outlier *list) {
    int found = 0;
    for (int block = 0; block < width; block += 32) {
        ints peaks = 0;
        EACH_OF(v, PER_BLOCK,
            floats values = load_floats(x + block + v * VECTOR);
            store_floats(values, rest + block + v * VECTOR);
            peaks = max_ints(peaks, magnitude_bits(values)))
        if (!(as_float(largest_int_of(peaks)) > limit)) continue;
#pragma nounroll
        for (int i = block; i < block + 32; i++) {
            if (__builtin_fabsf(x[i]) > limit) list[found++] = (Outlier){first + i, x[i]}, rest[i] = 0.0f;
        }
    }
    return found;
}

INLINE float peak_of(const float *x, int width) {
    ints peaks[PER_BLOCK];
    EACH_OF(v, PER_BLOCK, peaks[v] = 0)
#pragma nounroll
    for (int i = 0; i < width; i += 32) EACH_OF(v, PER_BLOCK, peaks[v] = max_ints(peaks[v], magnitude_bits(load_floats(x + i + v * VECTOR))))
    EACH_OF(v, PER_BLOCK, peaks[0] = max_ints(peaks[0], peaks[v]))
    return as_float(largest_int_of(peaks[0]));
}

INLINE float mean_magnitude(const float *x, int cols) {
    floats sums[PER_BLOCK];
    EACH_OF(v, PER_BLOCK, sums[v] = 0.0f)
#pragma nounroll
    for (int i = 0; i < cols; i += 32) EACH_OF(v, PER_BLOCK, sums[v] += as_floats(magnitude_bits(load_floats(x + i + v * VECTOR))))
    float sum = 0.0f;
    EACH_OF(v, PER_BLOCK, sum += sum_of(sums[v]))
    return sum / cols;
}

// `cols` is a multiple of 32, as every quantised row is. If ROUTED, `step` lists the experts' tiles (compiler/tiles.py),
// and if GATHERED too, `sources` has the token of each of their rows.
KERNEL void quantize_spans(GROUP_IDS const int *step, int count_at, int cols, const float *x_floats, int x_stride, char *spans,
                           const int *sources, int outlier_ratio) {
    float rest[SPAN];
    const int *experts_tile = step + group_z * TILE_WORDS;
    int start = ROUTED ? experts_tile[TILE_FIRST] : 0, end = start + (ROUTED ? experts_tile[TILE_ROWS] : step[count_at]);
    start += group_y * TILE_TOKENS;
    for (int token = start; token < MIN(start + TILE_TOKENS, end); token++) {
        const float *row = x_floats + (GATHERED ? sources[token] : token) * x_stride;
        float limit = outlier_ratio * mean_magnitude(row, cols) + 1e-30f;
        Outlier *list = outliers_of(spans, Q8_TOKENS, cols, token);
        int found = 0, own = token % TILE_TOKENS;
        for (int first = 0; first < cols; first += SPAN) {
            const float *x = row + first;
            int width = MIN(SPAN, cols - first);
            float peak = peak_of(x, width);
            if (peak > limit) {
                found += set_apart(rest, x, first, width, limit, list + 1 + found);
                x = rest, peak = peak_of(rest, width);
            }
            char *tile = tile_of(spans, Q8_TOKENS, first / SPAN, token);
            floats inverse = peak > 1e-30f ? 127.0f / peak : 0.0f;
            ulong *to = (ulong *)tile + own;
            words sums = 0;
#pragma nounroll
            for (int i = 0; i < width; i += 32, to += 4 * TILE_TOKENS) {
#pragma unroll
                for (int v = 0; v < PER_BLOCK; v++) {
                    words rounded = as_words(load_floats(x + i + v * VECTOR) * inverse + ROUNDER);  // in the low bits
                    runs bytes = __builtin_astype(to_codes(rounded), runs);
                    EACH_OF(run, VECTOR / 8, to[(v * VECTOR / 8 + run) * TILE_TOKENS] = bytes[run])
                    sums += rounded;
                }
            }
            tile_scales(tile)[own] = peak * (1.0f / 127.0f);
            if (!SIGNED_DOT) tile_sums(tile)[own] = (uint)int_sum_of(as_ints(sums)) - width * as_uint(ROUNDER);
        }
        list->column = found;
    }
}
