// A token's WIDTH floats as BF16, for cpu/bf16.cl: [block of 32][token], padded with zeros.

KERNEL void round_bf16(GROUP_IDS global const float *x, int x_stride, global simd *blocks) {
    for (int i = 0; i < WIDTH; i += 32) {
        floats values = load_some(x + group_y * x_stride + i, WIDTH - i);
        __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(blocks[i / 32 * TOKENS + group_y]) : "v"(values.lo), "v"(values.hi));
    }
}
