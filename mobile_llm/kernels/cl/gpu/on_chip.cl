// The local memory of a matrix kernel's tile: IQ4's values for each byte of two nibbles, as low | high << 16, if
// PAIR_TABLE; then room for two blocks of the group's activations, if STAGED.

#define PAIR_VECTORS (PAIR_TABLE * 64)
#define ON_CHIP MAX(1, PAIR_VECTORS + STAGED * 2 * 3 * TOKENS * TOKEN_LANES)

INLINE void start_group(local uint4 *on_chip) {
#if PAIR_TABLE
    for (int i = lane; i < 256; i += LANES) ((local uint *)on_chip)[i] = look_up((words)((i & 15) | i << 12), 0).x & 0x00FF00FFu;
    sync();
#endif
}

#define pair_at(nibbles, byte, table) *(local const uint *)((local const uchar *)(table) + (((byte) ? (nibbles) >> (8 * (byte) - 2) : (nibbles) << 2) & 1020u))
#define pairs_at(nibbles, byte, table) ((words)EACH_ROW(pair_at, nibbles, byte, table))
