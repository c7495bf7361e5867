// NVIDIA's packed product, conversions and byte permutation. Inline PTX is a statement, so these are functions.

static inline __attribute__((always_inline)) int dot_word(uint quants, uint inputs, int sum) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(quants), "r"(inputs));
    return sum;
}

static inline __attribute__((always_inline)) float2 widen_pair(uint pair) {
    float low, high;
    asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }" : "=f"(low), "=f"(high) : "r"(pair));
    return (float2)(low, high);
}

static inline __attribute__((always_inline)) float4 widen_pairs(uint2 pairs) { return (float4)(widen_pair(pairs.x), widen_pair(pairs.y)); }

// Each of the 4 low nibbles of `choice` picks one of the 8 bytes of a and b; from 8 on, it gives 0 for a byte below 128.
static inline __attribute__((always_inline)) uint permute(uint a, uint b, uint choice) {
    uint bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(a), "r"(b), "r"(choice));
    return bytes;
}

#define low_half(bits) widen_pair(bits).x
#define high_half(bits) widen_pair(bits).y
#define load_halves(pointer) widen_pairs(*(global const uint2 *)(pointer))  // the driver's vloada_half4 makes four loads
