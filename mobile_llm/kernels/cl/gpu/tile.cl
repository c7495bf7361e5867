// A block of VECTOR rows is unpacked into registers, then meets the tokens one by one, straight from their records.

// Tokens past `count` are skipped, RUN_TOKENS at a time.
#define MEET(t) \
    if (t && t % RUN_TOKENS == 0 && count <= t) continue; \
    MEET_RECORD(t, record_part)

INLINE void multiply_step(STEP_ARGUMENTS) {
    floats d = step_d, m = step_m;
    EACH_BLOCK {
        words q[8];
        floats scales[GROUPS], minima[GROUPS];
        EACH(upper, 2) unpack_half(q, 4 * upper, weights, body, i, upper, on_chip);
        if (RUN_TOKENS > 1) scales_under(d, m, scales, minima, weights, at, block);
        else block_scales(scales, minima, weights, at, block);  // where registers are that scarce, none hold d and m
        TIMES(TOKENS, MEET)
    }
}
