// The baseline family works on one value at a time. These are all that kernels/unpack.py and formulas.cl ask for.

#define KERNEL kernel __attribute__((reqd_work_group_size(LANES, 1, 1)))
#define GROUP_IDS
#define exponential(x) exp(clamp(x, -80.0f, 80.0f))
#define normal_cdf(x) (0.5f * erfc((x) * -0.707106781f))

// A half is 10 bits of fraction, 5 of exponent and a sign.
#define half_size(bits) ((bits & 0x7C00u) == 0 ? (float)(bits & 0x3FFu) / 16777216.0f : as_float(((bits & 0x7FFFu) << 13) + ((bits & 0x7C00u) == 0x7C00u ? 0x70000000u : 0x38000000u)))
#define low_half(bits) (bits & 0x8000u ? -half_size(bits) : half_size(bits))
#define high_half(bits) low_half((bits >> 16))
#define unsigned_to_float(bits) (float)(bits)
#define bits_to_float(bits) as_float(bits)
