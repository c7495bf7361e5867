// NEON, with the dot product (DOTPROD) and the int8 matrix product (I8MM) where the CPU has them.
// A vector is two registers. Instructions are named in assembly, as arm_neon.h is not OpenCL C.

typedef VECTOR_OF(int, 4) simd;
#define SIGNED_DOT 1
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

INLINE words look_up(words nibbles, int high) {
    words indexes = (nibbles >> (uint)(4 * high)) & 0x0F0F0F0Fu;
    uint4 table = (uint4)(TABLE_0, TABLE_1, TABLE_2, TABLE_3), low_rows, high_rows;
    __asm__("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(low_rows) : "w"(table), "w"(indexes.lo));
    __asm__("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(high_rows) : "w"(table), "w"(indexes.hi));
    return (words)(low_rows, high_rows);
}

#ifdef DOTPROD

// Four rows, times four words of inputs, each taken from its place in one register.
INLINE simd dot_four(simd sums, uint4 q0, uint4 q1, uint4 q2, uint4 q3, uint4 x) {
    __asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(q0), "w"(x));
    __asm__("sdot %0.4s, %1.16b, %2.4b[1]" : "+w"(sums) : "w"(q1), "w"(x));
    __asm__("sdot %0.4s, %1.16b, %2.4b[2]" : "+w"(sums) : "w"(q2), "w"(x));
    __asm__("sdot %0.4s, %1.16b, %2.4b[3]" : "+w"(sums) : "w"(q3), "w"(x));
    return sums;
}

#else

// Two words' products fit 16 bits, even -128 * -127 twice. Neighbours are then added, twice over.
INLINE simd dot_two(simd sums, uint4 q0, uint4 q1, uint x0, uint x1) {
    simd low, high;
    __asm__("smull %0.8h, %2.8b, %3.8b; smull2 %1.8h, %2.16b, %3.16b; smlal %0.8h, %4.8b, %5.8b; smlal2 %1.8h, %4.16b, %5.16b;"
            "saddlp %0.4s, %0.8h; saddlp %1.4s, %1.8h; addp %0.4s, %0.4s, %1.4s"
            : "=&w"(low), "=&w"(high) : "w"(q0), "w"((uint4)x0), "w"(q1), "w"((uint4)x1));
    return sums + low;
}

INLINE simd dot_four(simd sums, uint4 q0, uint4 q1, uint4 q2, uint4 q3, uint4 x) {
    return dot_two(dot_two(sums, q0, q1, x.x, x.y), q2, q3, x.z, x.w);
}

#endif

#ifdef I8MM
// smmla takes two tokens and two rows of 8 bytes each, and gives [token][row]. Pairing the rows' words does not
// depend on the token, so it happens once for a block.
INLINE void dot_two_tokens(ints *sums, const words *q, int count, const uint *x) {
    simd squares[4] = {0, 0, 0, 0};
#pragma unroll
    for (int j = 0; j < count; j += 2) {
        uint4 a = *(const uint4 *)(x + j / 4 * 4), b = *(const uint4 *)(x + 12 + j / 4 * 4);
        uint4 tokens = j % 4 ? (uint4)(a.hi, b.hi) : (uint4)(a.lo, b.lo);
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
            uint4 rows = (uint4)(q[j][2 * pair], q[j + 1][2 * pair], q[j][2 * pair + 1], q[j + 1][2 * pair + 1]);
            __asm__("smmla %0.4s, %1.16b, %2.16b" : "+w"(squares[pair]) : "w"(tokens), "w"(rows));
        }
    }
    sums[0] += (ints)(squares[0].lo, squares[1].lo, squares[2].lo, squares[3].lo);
    sums[1] += (ints)(squares[0].hi, squares[1].hi, squares[2].hi, squares[3].hi);
}
#endif

INLINE void dot_tokens(ints *sums, int tokens, const words *q, int count, const uint *x, int largest) {
#ifdef I8MM
    if (tokens == 2) return dot_two_tokens(sums, q, count, x);
#endif
#pragma unroll
    for (int j = 0; j < count; j += 4) {
#pragma unroll
        for (int t = 0; t < tokens; t++) {
            uint4 inputs = *(const uint4 *)(x + 12 * t + j);
            sums[t] = (ints)(dot_four(sums[t].lo, q[j].lo, q[j + 1].lo, q[j + 2].lo, q[j + 3].lo, inputs),
                             dot_four(sums[t].hi, q[j].hi, q[j + 1].hi, q[j + 2].hi, q[j + 3].hi, inputs));
        }
    }
}
