// What the shared kernels are written in, for a work-group of LANES work-items on any OpenCL 1.2 device.
// A vector is VECTOR (2 or 4) values. The family defines MAD.

// Kernels for one and for a few tokens must give the same bits, so the compiler may fuse nothing by itself.
#pragma OPENCL FP_CONTRACT OFF

#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#define WIDE(name) JOIN(name, VECTOR)
typedef WIDE(float) floats;
typedef WIDE(int) ints;
typedef WIDE(uint) words;
typedef WIDE(char) codes;

#if FORCED_INLINE
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline
#endif

// For MAD where fma is emulated. Unlike the builtin mad, it leaves a compiler no choice of which product to fuse.
INLINE floats multiply_add(floats a, floats b, floats c) {
#pragma OPENCL FP_CONTRACT ON
    return a * b + c;
}

#define KERNEL kernel __attribute__((reqd_work_group_size(LANES, 1, 1)))
#define GROUP_IDS
#define group_x ((int)get_group_id(0))
#define group_y ((int)get_group_id(1))
#define group_z ((int)get_group_id(2))
#define lane ((int)get_local_id(0))
#define sync() barrier(CLK_LOCAL_MEM_FENCE)
#define sync_global() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define take_ticket(counter) atomic_inc(counter)
#define FETCH_AHEAD(cursor, words)
#define fetch_line(pointer)
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

// Compilers may leave a long loop rolled whatever the pragma says, and its arrays then go to memory.
#define EACH_OF(i, count, body) { \
    typedef char at_most_16[(count) <= 16 ? 1 : -1]; \
    if (0 < (count)) { const int i = 0; body; } if (1 < (count)) { const int i = 1; body; } \
    if (2 < (count)) { const int i = 2; body; } if (3 < (count)) { const int i = 3; body; } \
    if (4 < (count)) { const int i = 4; body; } if (5 < (count)) { const int i = 5; body; } \
    if (6 < (count)) { const int i = 6; body; } if (7 < (count)) { const int i = 7; body; } \
    if (8 < (count)) { const int i = 8; body; } if (9 < (count)) { const int i = 9; body; } \
    if (10 < (count)) { const int i = 10; body; } if (11 < (count)) { const int i = 11; body; } \
    if (12 < (count)) { const int i = 12; body; } if (13 < (count)) { const int i = 13; body; } \
    if (14 < (count)) { const int i = 14; body; } if (15 < (count)) { const int i = 15; body; } }
#define TIMES(count, f) JOIN(TIMES_, count)(f, 0)
#define TIMES_1(f, i) f(i);
#define TIMES_2(f, i) TIMES_1(f, i) TIMES_1(f, (i + 1))
#define TIMES_3(f, i) TIMES_2(f, i) TIMES_1(f, (i + 2))
#define TIMES_4(f, i) TIMES_2(f, i) TIMES_2(f, (i + 2))
#define TIMES_8(f, i) TIMES_4(f, i) TIMES_4(f, (i + 4))
#define TIMES_16(f, i) TIMES_8(f, i) TIMES_8(f, (i + 8))

#define as_floats WIDE(as_float)
#define as_ints WIDE(as_int)
#define as_words WIDE(as_uint)
#define to_floats WIDE(convert_float)
#define to_ints WIDE(convert_int)
#define to_codes WIDE(convert_char)
#define max_floats fmax
#define min_floats fmin
#define max_ints max
#define root sqrt

// Floats may lie anywhere; halves are aligned to a whole vector.
#define load_floats(pointer) WIDE(vload)(0, pointer)
#define store_floats(value, pointer) WIDE(vstore)(value, 0, pointer)
#define load_halves(pointer) WIDE(vloada_half)(0, (global const half *)(pointer))
#define load_half(pointer) ((floats)vload_half(0, (global const half *)(pointer)))
#define store_halves(value, pointer) JOIN(WIDE(vstorea_half), _rte)(value, 0, (local half *)(pointer))

#if VECTOR == 4
#define IOTA ((ints)(0, 1, 2, 3))
#define FOLD(v, join) return join(join(v.x, v.y), join(v.z, v.w))
#define EACH_ROW(f, v, a, b) (f((v).x, a, b), f((v).y, a, b), f((v).z, a, b), f((v).w, a, b))
#define of_texel(four) (four)
#else
#define IOTA ((ints)(0, 1))
#define FOLD(v, join) return join(v.x, v.y)
#define EACH_ROW(f, v, a, b) (f((v).x, a, b), f((v).y, a, b))
#define of_texel(four) (four).xy
#endif
#define FOLD_MAX max
