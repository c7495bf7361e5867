// Decode and prefill in the 64 registers of a lane, with nothing staged, since local memory is only cache: half a block of
// VECTOR rows is unpacked at a time, and the products of all the tokens wait for the other half.
//
// Products start from the bits of the float 1.5 * 2^23, so they are that float plus their value, and one fused
// multiply-add both converts and scales them. It is exact, as a scale has at most 19 significant bits.

#define LIFT 12582912.0f

#define MULTIPLY_TOKEN(t) \
    if (GROUPS == 2 || !upper) products[t] = as_int(LIFT) + first_product(q8_part(t, 2), upper); \
    products[t] = dot_half(q, 0, q8_part(t, upper), products[t])
#define ADD(t) sums[t] = add_group(sums[t], fma(as_floats(products[t]), scale, drop), minimum, q8_part(t, 2), group)

#define HALF_BLOCK(which) { \
    const int upper = which, group = GROUPS == 2 && upper; \
    words q[4]; \
    unpack_half(q, 0, weights, body, i, upper, on_chip); \
    TIMES(TOKENS, MULTIPLY_TOKEN) \
    if (GROUPS == 2 || upper) { \
        floats scales[GROUPS], minima[GROUPS]; \
        block_scales(scales, minima, weights, at, block); \
        floats scale = scales[group], minimum = minima[group], drop = scale * -LIFT; \
        TIMES(TOKENS, ADD) \
    } \
}

INLINE void multiply_block(STEP_ARGUMENTS, CURSOR body, int block, int i) {
    ints products[TOKENS];
    HALF_BLOCK(0)
    HALF_BLOCK(1)
}

#define MULTIPLY(i) multiply_block(sums, weights, at, x_q8, x, cols, count, on_chip, body, run * UNROLL + i, i)

INLINE void multiply_step(STEP_ARGUMENTS) {
    EACH_RUN { TIMES(UNROLL, MULTIPLY) }
}
