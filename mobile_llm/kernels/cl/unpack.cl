// Unpacks VECTOR neighbouring rows of any tensor type, on a CPU. weights/quants/layout.py has the layout, and the
// UNPACKED_ expressions come from kernels/unpack.py, as a GPU's do. `at` is the cursor of a step.

#define low_half(pairs) widen_half(pairs, 0)
#define high_half(pairs) widen_half(pairs, 1)
#define bits_to_float(bits) as_floats(bits)
#define unsigned_to_float(bits) to_floats(as_ints(bits))
#define signed_field(bits, shift, width) to_floats(as_ints(bits << (uint)(32 - width - shift)) >> (32 - width))
#ifdef BYTE_SHIFTS
#define byte_fields byte_field
#else
#define byte_fields(packed, shift, mask) bit_field(packed, shift, mask * 0x01010101u)
#endif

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

INLINE floats weight(WEIGHTS weights, CURSOR at, uint i) { return i % 2 ? UNPACKED_ODD : UNPACKED_EVEN; }

#else

#define BLOCKS (STEP / 32)
#define GROUPS (32 / GROUP)  // in a block
// A signed byte meets an unsigned dot product with 128 added.
#define BIASED (SIGNED && !SIGNED_DOT)
#define OFFSET (BIASED ? 128 : ZERO)

// Quants 4j to 4j + 3 of a block, one in each byte.
INLINE words quants(WEIGHTS weights, CURSOR at, int block, uint j) {
    at += (HEADER + block * (LOW_BITS + HIGH_BITS)) * NEXT_WORD;
#if defined(JOINS_NIBBLES) && LOW_BITS == 4 && HIGH_BITS
    return joined_nibbles(word(j / 2), j % 2, word(4 + j * HIGH_BITS / 8), j * HIGH_BITS % 8, HIGH_BITS);
#endif
    return SIGNED_DOT ? UNPACKED_SIGNED : UNPACKED_UNSIGNED;
}

// `group` counts through the step, whose first word has the halves d and m. Those come as step_d and step_m.
#define step_d UNPACKED_D
#define step_m UNPACKED_M
INLINE floats scale_of(floats d, WEIGHTS weights, CURSOR at, uint group) { return UNPACKED_SCALE; }
INLINE floats minimum_of(floats m, WEIGHTS weights, CURSOR at, uint group) { return UNPACKED_MINIMUM; }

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

#endif
