// dot_rows(quants, inputs, sums): to each row's sum, add the products of its 4 quants with 4 signed int8 inputs.
// SIGNED_DOT says whether quants are read as signed. A file before this one may have defined it, and dot_word.

#if defined(DOT_KHR) && !defined(SIGNED_DOT)
#define SIGNED_DOT 1
#define dot_word(quants, inputs, sum) (dot_4x8packed_ss_int(quants, inputs) + (sum))
#endif

#ifdef DOT_FLOAT
// With no packed product, floats: exact, since a block's sum stays below 2^24, and faster than integer multiplies.
#define SIGNED_DOT 0
#define dots floats
#define dots_to_floats(sums) (sums)
INLINE floats dot_rows(words quants, uint inputs, floats sums) {
    EACH(i, 4) {
        float input = (float)((int)(inputs << (24 - 8 * i)) >> 24);
        words bytes = bit_field(quants, 8 * i, 255u);
        sums = MAD(to_floats(bytes), (floats)input, sums);
    }
    return sums;
}
#else
#define dots ints
#define dots_to_floats to_floats
INLINE ints dot_rows(words quants, uint inputs, ints sums) {
    sums.x = dot_word(quants.x, inputs, sums.x);
    sums.y = dot_word(quants.y, inputs, sums.y);
#if VECTOR == 4
    sums.z = dot_word(quants.z, inputs, sums.z);
    sums.w = dot_word(quants.w, inputs, sums.w);
#endif
    return sums;
}
#endif
