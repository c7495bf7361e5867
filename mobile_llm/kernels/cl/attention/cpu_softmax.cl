// What a CPU's softmax is made of.

// One instruction for each register on NEON, where clang would spend two.
INLINE floats larger(floats a, floats b) {
#ifdef __aarch64__
    __typeof__(a.lo) low, high;
    __asm__("fmax %0.4s, %1.4s, %2.4s" : "=w"(low) : "w"(a.lo), "w"(b.lo));
    __asm__("fmax %0.4s, %1.4s, %2.4s" : "=w"(high) : "w"(a.hi), "w"(b.hi));
    return (floats)(low, high);
#else
    return max_floats(a, b);
#endif
}

// 2^x for x <= 0, within 2e-7. It is exactly 1 at 0, and 0 below -80, which keeps subnormals away. A NaN is kept.
INLINE floats power_of_two(floats x) {
    x = x < -80.0f ? (floats)-127.0f : x;
    floats biased = x + 12583039.0f;  // 1.5 * 2^23 + 127: its low bits are the exponent of 2^round(x)
    floats f = x - (biased - 12583039.0f);
    floats p = MAD(MAD(f, (floats)1.32647e-3f, (floats)9.67151e-3f), f, (floats)5.550734e-2f);
    p = MAD(MAD(MAD(p, f, (floats)0.24022242f), f, (floats)0.693147f), f, (floats)1.0f);
    return p * as_floats(as_words(biased) << 23);
}
