// What the shared kernels are written in, on a CPU: a work-group is one call with one lane, and a vector is VECTOR
// (8 or 32) values in SIMD registers. It needs clang's vector extensions and none of OpenCL's library, so a
// bare clang builds it. The instruction set's file adds MAD, root, the conversions of halves and the products.

#pragma OPENCL FP_CONTRACT OFF

#define global
#define local
#define LANES 1
#define lane 0
#define GROUP_IDS int group_x, int group_y, int group_z,
#define sync()
#define sync_global()
#define take_ticket(counter) ((*(counter))++)
#define INLINE static inline __attribute__((always_inline)) TARGET
#define KERNEL static __attribute__((noinline)) TARGET

#define VECTOR_OF(type, count) type __attribute__((ext_vector_type(count)))
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef VECTOR_OF(uint, 4) uint4;
typedef float floats __attribute__((ext_vector_type(VECTOR), aligned(VECTOR == 32 ? 64 : 32)));
typedef int ints __attribute__((ext_vector_type(VECTOR), aligned(VECTOR == 32 ? 64 : 32)));
#ifdef __aarch64__  // arm_pairs.cl starts from the middle of one
typedef uint words __attribute__((ext_vector_type(VECTOR), aligned(16)));
#else
typedef uint words __attribute__((ext_vector_type(VECTOR), aligned(VECTOR == 32 ? 64 : 32)));
#endif
typedef char codes __attribute__((ext_vector_type(VECTOR), aligned(4), may_alias));
typedef float loose_floats __attribute__((ext_vector_type(VECTOR), aligned(4), may_alias));
typedef ushort shorts __attribute__((ext_vector_type(VECTOR), aligned(2), may_alias));

#undef as_float
#undef as_int
#undef as_uint
#define as_float(x) __builtin_astype(x, float)
#define as_int(x) __builtin_astype(x, int)
#define as_uint(x) __builtin_astype(x, uint)
#define as_floats(x) __builtin_astype(x, floats)
#define as_ints(x) __builtin_astype(x, ints)
#define as_words(x) __builtin_astype(x, words)
#define to_floats(x) __builtin_convertvector(x, floats)
#define to_ints(x) __builtin_convertvector(x, ints)
#define to_codes(x) __builtin_convertvector(x, codes)

#define load_floats(pointer) ((floats)*(const loose_floats *)(pointer))
#define store_floats(value, pointer) (*(loose_floats *)(pointer) = (value))
#define load_halves(pointer) from_halves(*(const shorts *)(pointer))
#define load_half(pointer) from_halves((shorts)*(const ushort *)(pointer))
#define store_halves(value, pointer) (*(shorts *)(pointer) = to_halves(value))
#define widen_half(pairs, upper) from_halves(__builtin_convertvector((pairs) >> ((upper) ? 16u : 0u), shorts))

INLINE floats fused(floats a, floats b, floats c) {
    floats sum;
#pragma unroll
    for (int i = 0; i < VECTOR; i++) sum[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return sum;
}

INLINE floats max_floats(floats a, floats b) { return a > b ? a : b; }
INLINE floats min_floats(floats a, floats b) { return a < b ? a : b; }
INLINE ints max_ints(ints a, ints b) { return a > b ? a : b; }

#define FOLD_MAX(a, b) ((a) > (b) ? (a) : (b))
#define HALVE(half, whole, join) __typeof__(whole.lo) half = join(whole.lo, whole.hi)
#define FOLD_8(v, join) HALVE(four, v, join); HALVE(two, four, join); return join(two.x, two.y)
#if VECTOR == 32
#define IOTA ((ints)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31))
#define FOLD(v, join) HALVE(sixteen, v, join); HALVE(eight, sixteen, join); FOLD_8(eight, join)
#else
#define IOTA ((ints)(0, 1, 2, 3, 4, 5, 6, 7))
#define FOLD FOLD_8
#endif

// Weights stream in order, through tile after tile, so the lines to come can be asked for long before their use.
// They are used once, and are kept from pushing everything else out of the caches.
#define stream_line(pointer, ahead) __builtin_prefetch((const char *)(pointer) + (ahead), 0, 0)
#define AHEAD 5120
#define FETCH_AHEAD(cursor, count) \
    _Pragma("unroll") for (int line = 0; line < (count) * VECTOR * 4; line += 64) stream_line(cursor, AHEAD + line)

#define ROUNDER 12582912.0f  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits

#define row_within(row, rows) MIN(row, ((rows) - 1) & -VECTOR)  // a vector past a matrix's end repeats its last rows

#define fetch_line(pointer) __builtin_prefetch(pointer)

// dot_tokens(sums, tokens, q, count, x, largest): to sums[t], add the products of `count` words of quants, none above
// `largest`, with the words from x + 12 * t on. Most instruction sets make it from a product of one word.
#define DOT_TOKENS_FROM(dot_rows) \
    INLINE void dot_tokens(ints *sums, int tokens, const words *q, int count, const uint *x, int largest) { \
        _Pragma("unroll") for (int j = 0; j < count; j++) \
            _Pragma("unroll") for (int t = 0; t < tokens; t++) sums[t] = dot_rows(q[j], x[12 * t + j], sums[t]); \
    }
