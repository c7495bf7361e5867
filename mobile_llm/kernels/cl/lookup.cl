// The value of the low or high nibble of each byte. `table` holds the 16 values, 4 to a word.

INLINE words look_up(words nibbles, int upper, uint4 table) {
    words values = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        words index = nibbles >> (uint)(8 * i + 4 * upper);
        words low = (index & 4u) == 0 ? (words)table.x : (words)table.y;
        words high = (index & 4u) == 0 ? (words)table.z : (words)table.w;
        values |= ((((index & 8u) == 0 ? low : high) >> ((index & 3u) << 3)) & 255u) << (uint)(8 * i);
    }
    return values;
}
