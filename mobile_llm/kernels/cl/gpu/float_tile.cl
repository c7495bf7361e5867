// For the float form, where 8 words of quants would fill the registers as floats: each word meets all the tokens.

INLINE void multiply_step(STEP_ARGUMENTS) {
    EACH_BLOCK {
        global const uint *inputs = (global const uint *)(*x + i * RECORD_TOKENS * 3);
        EACH(g, GROUPS) {
            floats products[TOKENS], scales[GROUPS], minima[GROUPS];
            EACH(t, TOKENS) products[t] = first_product(record_part(t, 2), g);
#pragma nounroll
            for (int pair = g * 2; pair < (GROUPS == 1 ? 4 : g * 2 + 2); pair++) EACH(j, 2) {
                words q = quants(weights, body, i, 2 * pair + j);
                EACH(t, TOKENS) products[t] = dot_rows(q, inputs[t * RECORD + 2 * pair + j], products[t]);
            }
            block_scales(scales, minima, weights, at, block);
            EACH(t, TOKENS) sums[t] = add_group(sums[t], products[t] * scales[g], minima[g], record_part(t, 2), g);
        }
    }
}
