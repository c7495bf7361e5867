// For the float form, where 8 words of quants would fill the registers as floats: each word meets all the tokens.

#define AT_ONCE (LOOKUP ? 1 : 2)  // words; the loops hide their counts as EACH_RUN does
#define START(t) products[t] = first_product(q8_part(t, 2), g)
#define MULTIPLY_TOKEN(t) products[t] = dot_rows(q, ((global const uint *)&q8_part(t, 0))[j], products[t])
#define ADD(t) sums[t] = add_group(sums[t], products[t] * scale, minimum, q8_part(t, 2), g)

INLINE void multiply_step(STEP_ARGUMENTS) {
    EACH_BLOCK {
        for (int g = 0; g < (GROUPS == 1 ? 1 : GROUPS + (cols & 31)); g++) {
            floats products[TOKENS];
            TIMES(TOKENS, START)
#pragma nounroll
            for (uint turn = g * 4 / AT_ONCE; turn < (GROUPS == 1 ? 8 : g * 4 + 4) / AT_ONCE + (cols & 31); turn++) EACH(k, AT_ONCE) {
                uint j = AT_ONCE * turn + k;
                words q = quants(weights, body, i, j);
                TIMES(TOKENS, MULTIPLY_TOKEN)
            }
            floats scale = scale_of(step_d, weights, at, block * GROUPS + g);
            floats minimum = HAS_MINIMUM ? minimum_of(step_m, weights, at, block * GROUPS + g) : (floats)0.0f;
            TIMES(TOKENS, ADD)
        }
    }
}
