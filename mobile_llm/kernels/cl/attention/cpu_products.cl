// The innermost loops of attention in prefill on a CPU, for each instruction set, and the quantising that feeds them.
// Each product takes a run of vectors and 8 scalars for each, and keeps the 8 vectors of sums in registers.
{% import "attention/prefill.cl" as prefill with context %}


// sums[j] += vectors[i] * scalars[i * stride + j]
INLINE void multiply_floats(floats *sums, const floats *vectors, const float *scalars, int stride, int from, int to) {
#pragma unroll 2
    for (int i = from; i < to; i++) {
#ifdef __aarch64__
        floats row = load_floats(scalars + i * stride);  // NEON multiplies by a register's element
#else
        const float *row = scalars + i * stride;  // x86 broadcasts as it loads
#endif
        EACH_OF(j, 8, sums[j] = MAD(vectors[i], (floats)row[j], sums[j]))
    }
}

// Negative values give 0, which NEON does by itself.
INLINE words to_unsigned(floats x) {
#ifdef __aarch64__
    uint4 low, high;
    __asm__("fcvtzu %0.4s, %1.4s" : "=w"(low) : "w"(x.lo));
    __asm__("fcvtzu %0.4s, %1.4s" : "=w"(high) : "w"(x.hi));
    return (words)(low, high);
#else
    return as_words(to_ints(max_floats(x, (floats)0.0f)));
#endif
}

// to[j][i] = from[i][j], for 8 x 8 floats.
INLINE void transpose(float *to, int to_stride, const float *from, int from_stride) {
    typedef float eight __attribute__((ext_vector_type(8), aligned(4), may_alias));
    eight a[8], b[8];
    EACH_OF(i, 8, a[i] = *(const eight *)(from + i * from_stride))
    EACH_OF(i, 4, b[2 * i] = __builtin_shufflevector(a[2 * i], a[2 * i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
                  b[2 * i + 1] = __builtin_shufflevector(a[2 * i], a[2 * i + 1], 2, 10, 3, 11, 6, 14, 7, 15))
    EACH_OF(i, 4, int at = i / 2 * 4 + i % 2;
                  a[2 * i] = __builtin_shufflevector(b[at], b[at + 2], 0, 1, 8, 9, 4, 5, 12, 13);
                  a[2 * i + 1] = __builtin_shufflevector(b[at], b[at + 2], 2, 3, 10, 11, 6, 7, 14, 15))
    EACH_OF(i, 4, *(eight *)(to + i * to_stride) = __builtin_shufflevector(a[i], a[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
                  *(eight *)(to + (i + 4) * to_stride) = __builtin_shufflevector(a[i], a[i + 4], 4, 5, 6, 7, 12, 13, 14, 15))
}

{% if INT8 %}

// Stores two rows of words from column `at` on. smmla wants a column's two words side by side.
INLINE void store_rows(uint *rows, int width, int at, words first, words second) {
#ifdef I8MM
    *(words *)(rows + 2 * at) = __builtin_shufflevector(first, second, 0, 8, 1, 9, 2, 10, 3, 11);
    *(words *)(rows + 2 * at + 8) = __builtin_shufflevector(first, second, 4, 12, 5, 13, 6, 14, 7, 15);
#else
    *(words *)(rows + at) = first, *(words *)(rows + width + at) = second;
#endif
}

// join_bytes with no offset. NEON inserts each byte in one instruction.
INLINE words join_weights(const words *r) {
#ifdef __aarch64__
    uint4 low = r[0].lo, high = r[0].hi;
#define INSERT(to, from, shift) __asm__("sli %0.4s, %1.4s, #" #shift : "+w"(to) : "w"(from))
    INSERT(low, r[1].lo, 8); INSERT(high, r[1].hi, 8);
    INSERT(low, r[2].lo, 16); INSERT(high, r[2].hi, 16);
    INSERT(low, r[3].lo, 24); INSERT(high, r[3].hi, 24);
    return (words)(low, high) ^ 0x80808080u;
#else
    return {{ prefill.join_bytes(("r[0]", "r[1]", "r[2]", "r[3]"), 0, SIGNED_VECTORS) }};
#endif
}

// sums[j] += dot(the bytes of vectors[i], the signed bytes of row i's word at + j), for `count` rows.
// Arm's little cores run in order, so each turn loads the next one's operands, and `volatile` keeps it so.
INLINE void multiply_bytes(ints *sums, const words *vectors, const uint *rows, int width, int at, int count) {
#if defined(I8MM)
    uint4 squares[4][4];  // [pair of columns][pair of the vector's lanes], each 2 columns x 2 lanes
    EACH_OF(j, 4, EACH_OF(v, 4, squares[j][v] = (uint4)(sums[2 * j][2 * v], sums[2 * j][2 * v + 1], sums[2 * j + 1][2 * v], sums[2 * j + 1][2 * v + 1])))
    uint4 lanes[4], columns[4], next[4];
    EACH_OF(j, 4, lanes[j] = ((const uint4 *)vectors)[j]; columns[j] = ((const uint4 *)(rows + 2 * at))[j])
#pragma unroll 16
    for (int i = 2; i <= count; i += 2) {
        EACH_OF(j, 4,
            next[j] = ((const uint4 *)(vectors + i))[j];
            EACH_OF(v, 4, __asm__ volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(squares[j][v]) : "w"(columns[j]), "w"(lanes[v])))
            columns[j] = ((const uint4 *)(rows + i * width + 2 * at))[j])
        EACH_OF(j, 4, lanes[j] = next[j])
    }
    EACH_OF(j, 4, uint4 even[2]; uint4 odd[2];
        EACH_OF(v, 2, __asm__("zip1 %0.2d, %1.2d, %2.2d" : "=w"(even[v]) : "w"(squares[j][2 * v]), "w"(squares[j][2 * v + 1]));
                      __asm__("zip2 %0.2d, %1.2d, %2.2d" : "=w"(odd[v]) : "w"(squares[j][2 * v]), "w"(squares[j][2 * v + 1])))
        sums[2 * j] = as_ints(((words)(even[0], even[1]))); sums[2 * j + 1] = as_ints(((words)(odd[0], odd[1]))))
#elif defined(DOTPROD)
    uint4 halves[8][2];
    EACH_OF(j, 8, halves[j][0] = as_words(sums[j]).lo; halves[j][1] = as_words(sums[j]).hi)
    words next_lanes = vectors[0], next_columns = *(const words *)(rows + at);
#pragma unroll 32
    for (int i = 1; i <= count; i++) {
        uint4 lanes[2] = {next_lanes.lo, next_lanes.hi}, columns[2] = {next_columns.lo, next_columns.hi};
        next_lanes = vectors[i], next_columns = *(const words *)(rows + i * width + at);
#define DOT_COLUMN(j, element) EACH_OF(v, 2, __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[" #element "]" : "+w"(halves[j][v]) : "w"(lanes[v]), "w"(columns[(j) / 4])))
        EACH_OF(j, 2, DOT_COLUMN(4 * j, 0) DOT_COLUMN(4 * j + 1, 1) DOT_COLUMN(4 * j + 2, 2) DOT_COLUMN(4 * j + 3, 3))
    }
    EACH_OF(j, 8, sums[j] = as_ints(((words)(halves[j][0], halves[j][1]))))
#elif defined(VNNI) && VECTOR == 32
    typedef VECTOR_OF(int, 16) sixteen;
    sixteen halves[8][2];
    EACH_OF(j, 8, halves[j][0] = sums[j].lo; halves[j][1] = sums[j].hi)
#pragma unroll 2
    for (int i = 0; i < count; i++) EACH_OF(j, 8,
        sixteen column = (int)rows[i * width + at + j];
        __asm__("vpdpbusd %2, %1, %0" : "+v"(halves[j][0]) : "v"(vectors[i].lo), "v"(column));
        __asm__("vpdpbusd %2, %1, %0" : "+v"(halves[j][1]) : "v"(vectors[i].hi), "v"(column)))
    EACH_OF(j, 8, sums[j].lo = halves[j][0]; sums[j].hi = halves[j][1])
#elif defined(VNNI)
#pragma unroll 2
    for (int i = 0; i < count; i++) EACH_OF(j, 8, __asm__(VNNI " %2, %1, %0" : "+x"(sums[j]) : "x"(vectors[i]), "x"((words)rows[i * width + at + j])))
#else
    // vpmaddubsw's 16-bit pairs hold two products only if one side is at most 128, so the vector gives away its signs.
#pragma nounroll
    for (int i = 0; i < count; i++) {
        words sizes;
        __asm__("vpabsb %1, %0" : "=x"(sizes) : "x"(vectors[i]));
        EACH_OF(j, 8, words column = rows[i * width + at + j];
            __asm__("vpsignb %2, %1, %1; vpmaddubsw %1, %3, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
                    : "+x"(sums[j]), "+&x"(column) : "x"(vectors[i]), "x"(sizes), "x"((words)0x00010001u)))
    }
#endif
}

// Rotates each SPREAD of DIMS vectors in place, lane by lane. It leaves them sqrt(SPREAD) times as large.
INLINE void spread_channels(floats *values) {
#pragma nounroll
    for (floats *run = values; SPREAD > 1 && run < values + DIMS; run += 8) {
        floats x[8];
        EACH_OF(i, 8, x[i] = run[i])
        EACH_OF(stage, 3, EACH_OF(pair, 4, int i = pair + (pair & -(1 << stage)); floats a = x[i]; floats b = x[i + (1 << stage)];
                                           x[i] = a + b; x[i + (1 << stage)] = a - b))
        EACH_OF(i, 8, run[i] = x[i])
    }
#pragma nounroll
    for (int i = 0; SPREAD == 32 && i < DIMS / 4; i++) {
        floats *x = values + i / 8 * 32 + i % 8;
        floats a = x[0] + x[8], b = x[0] - x[8], c = x[16] + x[24], d = x[16] - x[24];
        x[0] = a + c, x[8] = b + d, x[16] = a - c, x[24] = b - d;
    }
}

// Rounds `count` vectors to int8 under one scale for each lane, which it returns, and sums each lane's codes.
INLINE floats quantize_lanes(uint *rows, int width, int at, const floats *values, int count, int is_signed, ints *sums) {
    ints bits = 0;  // compared as integers, so that a NaN wins and reaches the scale
    for (int i = 0; i < count; i++) bits = max_ints(bits, as_ints(values[i]) & 0x7FFFFFFF);
    floats peak = as_floats(bits), inverse = peak > 1e-30f ? 127.0f / peak : (floats)0.0f;
    words total = 0u - count * as_uint({{ prefill.ROUNDER }}), signs = is_signed ? 0x80808080u : 0u;
#pragma nounroll
    for (int i = 0; i < count; i += 8) {
        words r[8];
        EACH_OF(j, 8, r[j] = as_words(MAD(values[i + j], inverse, (floats){{ prefill.ROUNDER }})); total += r[j])
        store_rows(rows + i / 4 * width, width, at, {{ prefill.join_bytes(("r[0]", "r[1]", "r[2]", "r[3]"), 128, false) }} ^ signs,
                   {{ prefill.join_bytes(("r[4]", "r[5]", "r[6]", "r[7]"), 128, false) }} ^ signs);
    }
    *sums = as_ints(total);
    return peak * (1.0f / 127.0f);
}

{% endif %}
