// NVIDIA's packed product and byte permutation, by inline PTX.

#define SIGNED_DOT 1

INLINE int dot_word(uint quants, uint inputs, int sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(quants), "r"(inputs));
    return sum;
}

// Each of the 4 low nibbles of `choice` picks one of the 8 bytes of a and b.
INLINE uint permute(uint a, uint b, uint choice) {
    uint bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(a), "r"(b), "r"(choice));
    return bytes;
}

INLINE uint look_up_word(uint nibbles, int upper, int unused) {
    uint within = nibbles & 0x77777777u, between = (nibbles >> 1 & 0x44444444u) | 0x32103210u, values[2];
    EACH(i, 2) values[i] = permute(permute(TABLE_0, TABLE_1, within >> 16 * i), permute(TABLE_2, TABLE_3, within >> 16 * i), between >> 16 * i);
    return permute(values[0], values[1], upper ? 0x7531u : 0x6420u);
}

INLINE words look_up(words nibbles, int upper) { return (words)EACH_ROW(look_up_word, nibbles, upper, 0); }
