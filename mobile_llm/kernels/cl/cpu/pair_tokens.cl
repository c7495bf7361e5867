// From a step's q8 blocks to the pairs of token_pair.cl, which begin `at` bytes into `out`. A group takes SOME blocks.

KERNEL void pair_tokens(GROUP_IDS const int *step, int count_at, int blocks, const simd *q8, char *out, int at) {
#pragma nounroll
    for (int block = group_x * SOME; block < MIN(blocks, (group_x + 1) * SOME); block++) {
        const simd *a = q8 + 3 * Q8_TOKENS * block, *b = a + 3;
        TokenPair *pair = (TokenPair *)(out + at) + PAIRS * block;
#pragma nounroll
        for (int left = step[count_at]; left > 0; left -= 2, a += 6, b += 6, pair++) {
            EACH_OF(i, 4, pair->runs[i] = as_sixteen((i % 2 ? (simd)(a[i / 2].odd, b[i / 2].odd) : (simd)(a[i / 2].even, b[i / 2].even))))
            pair->scales = __builtin_astype((simd)(a[2].xx, b[2].xx), quad);
            simd whole = (simd)(a[2].yy, b[2].yy), first = (simd)(a[2].zz, b[2].zz);
#pragma unroll
            for (int g = 0; g < GROUPS; g++) {
                simd sums = GROUPS == 1 ? whole : g ? whole - first : first, start = as_int(ROUNDER) - OFFSET * sums;
                EACH_OF(i, 2, pair->starts[g][i] = start)
                if (HAS_MINIMUM) pair->sums[g] = __builtin_convertvector(sums, quad);
            }
        }
    }
}
