// dot(quants, inputs, sums): to each row's sum, add the products of its 4 quants with 4 signed int8 inputs.
// SIGNED_DOT says whether quants are read as signed. This file has the forms that belong to no phone's vendor.

#if defined(DOT_NVIDIA)
#define SIGNED_DOT 1
INLINE int dot_word(uint quants, uint inputs, int sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(quants), "r"(inputs));
    return sum;
}
#elif defined(DOT_KHR)
#define SIGNED_DOT 1
#define dot_word(quants, inputs, sum) (dot_4x8packed_ss_int(quants, inputs) + (sum))
#endif

#ifdef DOT_FLOAT
// With no packed product, floats: exact, since a block's sum stays below 2^24, and faster than integer multiplies.
#define SIGNED_DOT 0
#define dots floats
#define dots_to_floats(sums) (sums)
INLINE floats dot_rows(words quants, uint inputs, floats sums) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float input = (float)((int)(inputs << (24 - 8 * i)) >> 24);
        sums = MAD(to_floats((quants >> (uint)(8 * i)) & 255u), (floats)input, sums);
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
