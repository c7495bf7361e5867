// For the compilers that turn bit operations and conversions on whole vectors into garbage (E031.38 and E031.41, as
// llama.cpp's mul_mv_q6_k_f32_flat.cl reports). The hardware is scalar, so spelling them out costs nothing.

#define one_field(packed, shift, mask) (((shift) >= 0 ? (packed) >> (uint)(shift) : (packed) << (uint)-(shift)) & (mask))
#define bit_field(packed, shift, mask) ((words)EACH_ROW(one_field, packed, shift, mask))

#define one_float(value, a, b) (float)(value)
#undef to_floats
#define to_floats(values) ((floats)EACH_ROW(one_float, values, 0, 0))
