// NVIDIA's packed product, conversions and byte permutation, by inline PTX.

#define SIGNED_DOT 0

INLINE int dot_word(uint quants, uint inputs, int sum) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(quants), "r"(inputs));
    return sum;
}

// One load, where the driver's vloada_half4 makes four.
INLINE float2 widen_pair(uint pair) {
    float low, high;
    asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }" : "=f"(low), "=f"(high) : "r"(pair));
    return (float2)(low, high);
}

INLINE float4 widen_pairs(uint2 pairs) { return (float4)(widen_pair(pairs.x), widen_pair(pairs.y)); }
#undef load_halves
#define load_halves(pointer) widen_pairs(*(global const uint2 *)(pointer))

// Each of the 4 low nibbles of `choice` picks one of the 8 bytes of a and b; from 8 on, it gives 0 for a byte below 128.
INLINE uint permute(uint a, uint b, uint choice) {
    uint bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(a), "r"(b), "r"(choice));
    return bytes;
}

// The first 8 values are negative and the rest positive, so each half is a table of sizes below 128.
INLINE uint look_up_word(uint nibbles, int upper, int unused) {
    uint values[2];
    EACH(i, 2) values[i] = 0x80808080u - permute(0x80808080u - TABLE_0, 0x80808080u - TABLE_1, nibbles >> 16 * i)
                         + permute(TABLE_2 - 0x80808080u, TABLE_3 - 0x80808080u, (nibbles ^ 0x88888888u) >> 16 * i);
    return permute(values[0], values[1], upper ? 0x7531u : 0x6420u);
}

INLINE words look_up(words nibbles, int upper) { return (words)EACH_ROW(look_up_word, nibbles, upper, 0); }
