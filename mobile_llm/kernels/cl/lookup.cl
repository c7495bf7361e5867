// The IQ4 value of the low or high nibble of each byte. TABLE_0 to TABLE_3 hold the 16 values, 4 to a word.

INLINE words look_up(words nibbles, int upper) {
    words values = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        words index = nibbles >> (uint)(8 * i + 4 * upper);
        words low = (index & 4u) == 0 ? (words)TABLE_0 : (words)TABLE_1;
        words high = (index & 4u) == 0 ? (words)TABLE_2 : (words)TABLE_3;
        values |= ((((index & 8u) == 0 ? low : high) >> ((index & 3u) << 3)) & 255u) << (uint)(8 * i);
    }
    return values;
}
