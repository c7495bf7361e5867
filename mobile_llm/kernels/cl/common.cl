// Helpers for every kernel, on top of a prelude.

// The step buffer and q8 blocks are laid out in abi.py, whose constants are macros here.
#define token_entry(token, word) step[STEP_HEADER + (token) * TOKEN_WORDS + (word)]
#define sequence_start(i) token_entry(i, FIRST_TOKEN)
#define sequence_end(i) ((i) + 1 < step[STEP_SEQUENCES] ? sequence_start((i) + 1) : step[STEP_TOKENS])

#define PER_BLOCK (32 / VECTOR)

#define LOWEST -3e38f  // some compilers mishandle infinity
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define PLUS(a, b) ((a) + (b))
#define PRAGMA(text) _Pragma(#text)
#define UNROLLED(times) PRAGMA(unroll times)  // not every preprocessor expands a macro in a #pragma

// A loop over private arrays. A GPU's prelude writes it out, up to 16 turns. `body` may have commas only in brackets.
#ifndef EACH_OF
#define EACH_OF(i, count, body) PRAGMA(unroll) for (int i = 0; i < (count); i++) { body; }
#endif

// Over up to 4 tokens. A count that is constant only after inlining would leave a loop, and its arrays in memory.
#define EACH_TOKEN(i, count, body) EACH_OF(i, 4, if (i < (count)) { body; })

#ifndef bit_field
#define bit_field(packed, shift, mask) (((shift) >= 0 ? (packed) >> (uint)(shift) : (packed) << (uint)-(shift)) & (mask))
#endif

INLINE float sum_of(floats v) { FOLD(v, PLUS); }
INLINE float largest_of(floats v) { FOLD(v, FOLD_MAX); }
INLINE int int_sum_of(ints v) { FOLD(v, PLUS); }
INLINE int largest_int_of(ints v) { FOLD(v, FOLD_MAX); }

// The first `count` values of a vector; the rest load as 0. Loads may read on, since buffers end in slack.
INLINE floats load_some(global const float *from, int count) {
    return count >= VECTOR ? load_floats(from) : IOTA < count ? load_floats(from) : (floats)0.0f;
}

INLINE void store_some(floats value, global float *to, int count) {
    if (count >= VECTOR) store_floats(value, to);
    else for (int i = 0; i < count; i++) to[i] = sum_of(IOTA == i ? value : (floats)0.0f);
}

INLINE float inner_product(global const float *a, global const float *b, int count) {
    floats sums = 0.0f;
    for (global const float *end = a + count; a < end; a += VECTOR, b += VECTOR) {  // Mesa would unroll an index, and spill
        int left = count % VECTOR ? (int)(end - a) : VECTOR;
        sums = MAD(load_some(a, left), load_some(b, left), sums);
    }
    return sum_of(sums);
}

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
INLINE ints nearest(floats x) { return as_ints(x + 12582912.0f) - 0x4B400000; }

// e^x = 2^n * 2^f. Within 3e-7, the same on every device, and never infinite or subnormal.
INLINE floats exponential(floats x) {
    floats power = max_floats(min_floats(x, (floats)80.0f), (floats)-80.0f);
    ints n = nearest(power * 1.44269504f);
    floats f = MAD(to_floats(n), (floats)-0.693145752f, power);
    f = MAD(to_floats(n), (floats)-1.42860677e-6f, f);
    floats p = MAD(f, (floats)1.38888889e-3f, (floats)8.36914840e-3f);
    p = MAD(MAD(MAD(p, f, (floats)4.16666667e-2f), f, (floats)0.166665300f), f, (floats)0.5f);
    return MAD(MAD(p, f, (floats)1.0f), f, (floats)1.0f) * as_floats((n + 127) << 23);
}

INLINE floats sigmoid(floats x) { return 1.0f / (1.0f + exponential(-x)); }

// Subtracting x from itself keeps a NaN or an infinity in sight.
INLINE floats softcap(floats x, float cap) { return MAD(sigmoid(x * (2.0f / cap)), (floats)(2.0f * cap), (x - x) - cap); }

// The standard normal distribution function, by Abramowitz and Stegun's 7.1.26.
INLINE floats normal_cdf(floats x) {
    floats t = 1.0f / MAD(max_floats(x, -x), (floats)0.231641888f, (floats)1.0f);
    floats p = MAD(MAD(t, (floats)0.5307027145f, (floats)-0.7265760135f), t, (floats)0.7107068705f);
    floats tail = MAD(MAD(p, t, (floats)-0.142248368f), t, (floats)0.127414796f) * t * exponential(x * x * -0.5f);
    return x < 0.0f ? tail : 1.0f - tail;
}

#define ACTIVATION_none 0
#define ACTIVATION_silu 1
#define ACTIVATION_gelu 2
#define ACTIVATION_sigmoid 3
#define ACTIVATION_gelu_erf 4
#define ACTIVATION_gelu_quick 5
INLINE floats activate(floats x, int activation) {
    if (activation == ACTIVATION_silu) return x * sigmoid(x);
    if (activation == ACTIVATION_gelu) return x * sigmoid(x * MAD(x * x, (floats)0.0713548163f, (floats)1.59576912f));
    if (activation == ACTIVATION_gelu_erf) return x * normal_cdf(x);
    if (activation == ACTIVATION_gelu_quick) return x * sigmoid(x * 1.702f);
    return activation == ACTIVATION_sigmoid ? sigmoid(x) : x;
}

INLINE void quantize(const floats *values, global uint *q8_block) {
    ints bits = 0;  // compared as integers, so that a NaN wins and reaches the scale
#pragma unroll
    for (int i = 0; i < PER_BLOCK; i++) bits = max_ints(bits, as_ints(values[i]) & 0x7FFFFFFF);
    float peak = as_float(largest_int_of(bits));
    float inverse = peak > 1e-30f ? 127.0f / peak : 0.0f;
    ints all = 0, first = 0;
#pragma unroll
    for (int i = 0; i < PER_BLOCK; i++) {
        ints rounded = nearest(values[i] * inverse);
        ((global codes *)q8_block)[i] = to_codes(rounded);
        all += rounded;
        first += rounded & (IOTA + i * VECTOR < 16);
    }
    int sum = int_sum_of(all);
    q8_block[Q8_SCALE] = as_uint(peak * (1.0f / 127.0f));
    q8_block[Q8_SUM] = sum;
    q8_block[Q8_FIRST_SUM] = int_sum_of(first);
    q8_block[Q8_FLOAT_SUM] = as_uint((float)sum);
}

// A result is wanted as floats, as q8 blocks, or as both.
#define RESULT global float *out, int out_stride, global uint *q8, int q8_tokens
#define emit(forms, values, token, column, count) emit_block(forms, values, token, column, count, out, out_stride, q8, q8_tokens)

// The 32 values from `column` on, of which `count` exist. Those that do not must be 0.
INLINE void emit_block(int forms, const floats *values, int token, int column, int count, RESULT) {
    if (forms & AS_Q8) quantize(values, q8 + ((column >> 5) * q8_tokens + token) * Q8_WORDS);
    if (forms & AS_FLOATS) {
        EACH_OF(i, PER_BLOCK, store_some(values[i], out + token * out_stride + column + i * VECTOR, count - i * VECTOR))
    }
}

// Matrix kernels read a q8 block as 3 vectors of 4 words, from a buffer unless the family has another way.
#ifndef Q8_BLOCKS
#define Q8_BLOCKS global const uint4 *restrict
#define Q8_CURSOR global const uint4 *
#define seek_q8(q8, index) ((q8) + (index))
#define fetch_q8(q8, cursor) (*(cursor))
#endif

// The left side of a matrix product, in the forms that its weights need.
#define INPUTS global const float *restrict x_floats, int x_stride, Q8_BLOCKS x_q8
