// A block of VECTOR rows is unpacked into registers, then meets the tokens one by one, straight from their q8 blocks.

// Up to 4 tokens cost half as much as 8.
#define MULTIPLY_TOKEN(t) \
    if (t == 4 && count <= 4) continue; \
    MULTIPLY_Q8(t, q8_part)

INLINE void multiply_step(STEP_ARGUMENTS) {
    floats d = step_d, m = step_m;
    EACH_BLOCK {
        words q[8];
        floats scales[GROUPS], minima[GROUPS];
        EACH(upper, 2) unpack_half(q, 4 * upper, weights, body, i, upper, on_chip);
        scales_under(d, m, scales, minima, weights, at, block);
        TIMES(TOKENS, MULTIPLY_TOKEN)
    }
}
