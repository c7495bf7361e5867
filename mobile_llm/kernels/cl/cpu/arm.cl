// NEON, with the dot product (DOTPROD) and the int8 matrix product (I8MM) where the CPU has them.
// A vector is two registers. Instructions are named in assembly, as arm_neon.h is not OpenCL C.

typedef VECTOR_OF(int, 4) simd;
typedef VECTOR_OF(uchar, 32) octets;
typedef VECTOR_OF(float, 4) quad;
#define SIGNED_DOT 1
#define SLOW_CONVERSION
#define MAD fused
#define relax() __asm__ volatile("isb")

INLINE float root(float x) {
    __asm__("fsqrt %s0, %s0" : "+w"(x));
    return x;
}

INLINE floats from_halves(shorts halves) {
    simd low, high;
    __asm__("fcvtl %0.4s, %1.4h" : "=w"(low) : "w"(halves));
    __asm__("fcvtl2 %0.4s, %1.8h" : "=w"(high) : "w"(halves));
    return as_floats(((ints)(low, high)));
}

INLINE shorts to_halves(floats values) {
    shorts halves;
    __asm__("fcvtn %0.4h, %1.4s; fcvtn2 %0.8h, %2.4s" : "=&w"(halves) : "w"(values.lo), "w"(values.hi));
    return halves;
}

// NEON shifts each byte by itself, so a byte's highest field needs no mask.
#define BYTE_SHIFTS
INLINE words byte_field(words packed, int shift, uchar mask) {
    octets bytes = __builtin_astype(packed, octets);
    bytes = shift >= 0 ? bytes >> (uchar)shift : bytes << (uchar)-shift;
    return as_words(bytes & mask);
}

// Each byte's low or `upper` nibble, under the field of `bits` bits at `shift` in the same byte of `high`. Two fields
// that lie a nibble apart share the work of clearing what is around them.
#define JOINS_NIBBLES
INLINE words joined_nibbles(words low, int upper, words high, int shift, int bits) {
    words nibbles = upper ? byte_field(low, 4, 15) : low, fields = byte_field(high, shift % 4, ((1 << bits) - 1) * 0x11);
    uint4 joined[2] = {nibbles.lo, nibbles.hi};
#pragma unroll
    for (int i = 0; i < 2; i++) {
        if (shift < 4) __asm__("sli %0.16b, %1.16b, #4" : "+w"(joined[i]) : "w"(i ? fields.hi : fields.lo));
        else __asm__("bit %0.16b, %1.16b, %2.16b" : "+w"(joined[i]) : "w"(i ? fields.hi : fields.lo), "w"((uint4)0xF0F0F0F0u));
    }
    return (words)(joined[0], joined[1]);
}

// Has a sum finished here. Else clang puts off the sums of a step's blocks until its end, and spills their terms.
#define SETTLES
INLINE floats settled(floats sum) {
    simd low = __builtin_astype(sum.lo, simd), high = __builtin_astype(sum.hi, simd);
    __asm__ volatile("" : "+w"(low), "+w"(high));
    return as_floats(((ints)(low, high)));
}

INLINE words look_up(words nibbles, int high, uint4 table) {
    words indexes = byte_field(nibbles, 4 * high, 15);
    uint4 low_rows, high_rows;
    __asm__("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(low_rows) : "w"(table), "w"(indexes.lo));
    __asm__("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(high_rows) : "w"(table), "w"(indexes.hi));
    return (words)(low_rows, high_rows);
}

#ifdef DOTPROD

// LLVM's own names are the same in every version, and unlike assembly they let it order the code for in-order cores.
typedef VECTOR_OF(char, 16) sixteen;
simd sdot(simd sums, sixteen a, sixteen b) __asm__("llvm.aarch64.neon.sdot.v4i32.v16i8");
simd smmla(simd sums, sixteen a, sixteen b) __asm__("llvm.aarch64.neon.smmla.v4i32.v16i8");
#define as_sixteen(x) __builtin_astype(x, sixteen)

// Four rows, times four words of inputs, each taken from its place in one register.
INLINE simd dot_four(simd sums, const uint4 *q, uint4 x, int largest) {
#pragma unroll
    for (int j = 0; j < 4; j++) sums = sdot(sums, as_sixteen(q[j]), as_sixteen((uint4)x[j]));
    return sums;
}

#else

// Products are summed in 16 bits for as long as they fit, which two words' always do; then neighbours are added.
INLINE simd dot_four(simd sums, const uint4 *q, uint4 x, int largest) {
    simd low, high;
#pragma unroll
    for (int j = 0; j < 4; j++) {
        if (j == 0 || (j == 2 && largest > 64))
            __asm__("smull %0.8h, %2.8b, %3.8b; smull2 %1.8h, %2.16b, %3.16b" : "=&w"(low), "=w"(high) : "w"(q[j]), "w"((uint4)x[j]));
        else __asm__("smlal %0.8h, %2.8b, %3.8b; smlal2 %1.8h, %2.16b, %3.16b" : "+&w"(low), "+w"(high) : "w"(q[j]), "w"((uint4)x[j]));
        if (j % 2 == 0 || (j == 1 && largest <= 64)) continue;
        if (largest <= 32) {
            __asm__("addp %1.8h, %1.8h, %2.8h; sadalp %0.4s, %1.8h" : "+w"(sums), "+&w"(low) : "w"(high));
        } else {
            __asm__("saddlp %0.4s, %0.8h; saddlp %1.4s, %1.8h; addp %0.4s, %0.4s, %1.4s" : "+&w"(low), "+&w"(high));
            sums += low;
        }
    }
    return sums;
}

#endif

#ifdef I8MM
INLINE quad fused_quad(quad a, quad b, quad c) { return fused((floats)(a, a), (floats)(b, b), (floats)(c, c)).lo; }

// smmla takes two rows and two tokens of 8 bytes each. For it, words j and j + 2 of a block are paired: afterwards the
// first has both for rows 0 to 3, and the second for rows 4 to 7.
INLINE void pair_words(words *a, words *b) {
    words low = __builtin_shufflevector(*a, *b, 0, 8, 1, 9, 2, 10, 3, 11);
    *b = __builtin_shufflevector(*a, *b, 4, 12, 5, 13, 6, 14, 7, 15), *a = low;
}
#endif

INLINE void dot_tokens(ints *sums, int tokens, const words *q, int count, const uint *x, int largest) {
#pragma unroll
    for (int j = 0; j < count; j += 4) {
        uint4 low[4] = {q[j].lo, q[j + 1].lo, q[j + 2].lo, q[j + 3].lo}, high[4] = {q[j].hi, q[j + 1].hi, q[j + 2].hi, q[j + 3].hi};
#pragma unroll
        for (int t = 0; t < tokens; t++) {
            uint4 inputs = *(const uint4 *)(x + 12 * t + j);
            sums[t] = (ints)(dot_four(sums[t].lo, low, inputs, largest), dot_four(sums[t].hi, high, inputs, largest));
        }
        // Else clang loads the block's second half early, and spills it.
        if (tokens > 1 && j == 0) for (int t = 0; t < tokens; t++) sums[t] = as_ints(settled(as_floats(sums[t])));
    }
}
