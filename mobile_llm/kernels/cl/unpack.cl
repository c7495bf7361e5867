// Unpacks VECTOR neighbouring rows of any tensor type. weights/quants/layout.py has the layout and gives the constants.
// `at` is the cursor of a step.

#define STEPS ((int)CEIL_DIV((uint)COLS, STEP))
#define NEXT_WORD (TILE / VECTOR)
#define NEXT_STEP (WORDS * NEXT_WORD)
#define word(index) fetch(weights, at + (index) * NEXT_WORD)
#if FLOAT_BITS || SLOT_BITS
#define ROW_WORDS (STEPS * WORDS)
#else
#define ROW_WORDS (STEPS * HEADER + (uint)COLS / 32 * (LOW_BITS + HIGH_BITS))
#endif
#define first_step(row) seek(weights, (uint)(row) / TILE * (ROW_WORDS * NEXT_WORD) + (uint)(row) % TILE / VECTOR)

#if FLOAT_BITS

INLINE floats weight(WEIGHTS weights, CURSOR at, int i) {
    if (FLOAT_BITS == 32) return as_floats(word(i));
    if (BRAIN_FLOAT) return as_floats(i % 2 ? word(i / 2) & 0xFFFF0000u : word(i / 2) << 16);
    return widen_half(word(i / 2), i % 2);
}

#else

#define BLOCKS (STEP / 32)
#define GROUPS (32 / GROUP)  // in a block
// A signed byte meets an unsigned dot product with 128 added.
#define BIASED (SIGNED && !SIGNED_DOT)
#define OFFSET (BIASED ? 128 : ZERO)

INLINE words plane(WEIGHTS weights, CURSOR at, int j, int bits, int lowest) {
    words packed = word(j * bits / 8);
    int shift = j * bits % 8 - lowest;
#ifdef BYTE_SHIFTS
    return byte_field(packed, shift, ((1u << bits) - 1) << lowest);
#else
    return bit_field(packed, shift, ((1u << bits) - 1) * 0x01010101u << lowest);
#endif
}

// Quants 4j to 4j + 3 of a block, one in each byte.
INLINE words quants(WEIGHTS weights, CURSOR at, int block, int j) {
    at += (HEADER + block * (LOW_BITS + HIGH_BITS)) * NEXT_WORD;
#if LOOKUP
    return look_up(word(j / 2), j % 2, (uint4)(TABLE) ^ (BIASED ? 0x80808080u : 0u));
#elif SIGNED
    return BIASED ? word(j) ^ 0x80808080u : word(j);
#elif HIGH_BITS
    return plane(weights, at, j, LOW_BITS, LOWEST_BIT) | plane(weights, at + LOW_BITS * NEXT_WORD, j, HIGH_BITS, LOW_BITS);
#else
    return plane(weights, at, j, LOW_BITS, LOWEST_BIT);
#endif
}

#if SLOT_BITS
#define SLOTS (32 / SLOT_BITS)  // in a word
#define SUB_BITS (HAS_MINIMUM ? SLOT_BITS / 2 : SLOT_BITS)

INLINE floats sub_scale(WEIGHTS weights, CURSOR at, int group, int shift) {
    uint slot = FIRST_SLOT + group;
    words packed = word(slot / SLOTS);
    words bits = bit_field(packed, slot % SLOTS * SLOT_BITS + shift, (1u << SUB_BITS) - 1);
    return to_floats(as_ints(bits));
}

// `group` counts through the step, whose first word has the halves d and m. Those come as step_d and step_m.
INLINE floats scale_of(floats d, WEIGHTS weights, CURSOR at, int group) {
    floats sub = sub_scale(weights, at, group, 0);
    return SUB_ZERO ? MAD(d, sub, d * -(float)SUB_ZERO) : d * sub;  // exact, fused or not
}
INLINE floats minimum_of(floats m, WEIGHTS weights, CURSOR at, int group) { return m * sub_scale(weights, at, group, SUB_BITS); }
#else
INLINE floats scale_of(floats d, WEIGHTS weights, CURSOR at, int group) { return widen_half(word(0), group >= BLOCKS / 2); }
INLINE floats minimum_of(floats m, WEIGHTS weights, CURSOR at, int group) { return widen_half(word(1), group >= BLOCKS / 2); }
#endif

// The sign of m is turned among the integers: a negated float keeps Mesa from fusing the products that follow.
#define step_d (widen_half(word(0), 0) * UNIT)
#define step_m widen_half(word(0) ^ 0x80000000u, 1)

INLINE void scales_under(floats d, floats m, floats *scales, floats *minima, WEIGHTS weights, CURSOR at, int block) {
#pragma unroll
    for (int g = 0; g < GROUPS; g++) {
        scales[g] = scale_of(d, weights, at, block * GROUPS + g);
        minima[g] = HAS_MINIMUM ? minimum_of(m, weights, at, block * GROUPS + g) : (floats)0.0f;
    }
}

INLINE void block_scales(floats *scales, floats *minima, WEIGHTS weights, CURSOR at, int block) {
    scales_under(step_d, step_m, scales, minima, weights, at, block);
}

// `metadata` is the end of an activation q8 block: its scale and sums.
INLINE int group_sum(uint4 metadata, int group) {
    return GROUPS == 1 ? (int)metadata.y : group ? (int)(metadata.y - metadata.z) : (int)metadata.z;
}

// Adds one block's part to a token's sums. Each of `products` must have started from -OFFSET * group_sum.
INLINE floats add_block(floats sums, const dots *products, const floats *scales, const floats *minima, uint4 metadata) {
    floats part = dots_to_floats(products[0]) * scales[0];
    if (GROUPS == 2) part = MAD(dots_to_floats(products[GROUPS - 1]), scales[GROUPS - 1], part);
#pragma unroll
    for (int g = 0; g < GROUPS * HAS_MINIMUM; g++)
        part = MAD(minima[g], (floats)(GROUPS == 1 ? as_float(metadata.w) : (float)group_sum(metadata, g)), part);
    return MAD(part, (floats)as_float(metadata.x), sums);
}

#endif
