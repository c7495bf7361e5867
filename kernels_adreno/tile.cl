// Prefill. Local memory is on the chip and its loads need no address arithmetic, so the group fetches each block's
// q8 blocks once, into one of two halves of it: a lane may fill one while the slowest still reads the other.
// A lane then unpacks its rows' block into registers, and passes its tokens by.

#define STAGE_VECTORS (3 * TOKENS * TOKEN_LANES)
// The q8 blocks are passed by value: a local operand of the dot product can miscompile.
#define staged_part(t, part) stage[3 * t + part]
#define MULTIPLY_TOKEN(t) MULTIPLY_Q8(t, staged_part)

INLINE void multiply_step(STEP_ARGUMENTS) {
    int own = (uint)lane / (ROWS / VECTOR) * TOKENS * 3;
    floats d = step_d, m = step_m;
    EACH_BLOCK {
        local uint4 *stage = on_chip + PAIR_VECTORS + (block & 1) * STAGE_VECTORS;
        EACH(part, CEIL_DIV(STAGE_VECTORS, LANES))
            if ((part + 1) * LANES <= STAGE_VECTORS || part * LANES + lane < STAGE_VECTORS)
                stage[part * LANES + lane] = q8_part(0, part * LANES + lane - own);
        words q[8];
        floats scales[GROUPS], minima[GROUPS];
        EACH(upper, 2) unpack_half(q, 4 * upper, weights, body, i, upper, on_chip);
        scales_under(d, m, scales, minima, weights, at, block);
        sync();
        stage += own;
        TIMES(TOKENS, MULTIPLY_TOKEN)
    }
}
