// Primitives that mean the same on every device. abi.py has the layout of the step buffer.

#define token_entry(token, word) step[STEP_HEADER + (token) * TOKEN_WORDS + (word)]
#define sequence_start(i) token_entry(i, FIRST_TOKEN)
#define sequence_end(i) ((i) + 1 < step[STEP_SEQUENCES] ? sequence_start((i) + 1) : step[STEP_TOKENS])

#define LOWEST -3e38f  // some compilers mishandle infinity
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

// The arguments for a result, which is wanted as floats, as q8 blocks, or as both.
#define RESULT global float *out, int out_stride, global uint *q8, int q8_tokens

#define sigmoid(x) (1.0f / (1.0f + exponential(-(x))))
// Subtracting x from itself keeps a NaN or an infinity in sight.
#define softcap(x, cap) (sigmoid((x) * (2.0f / (cap))) * (2.0f * (cap)) + (((x) - (x)) - (cap)))

#define activate(x, activation) activation(x)
#define ACTIVATION_none(x) (x)
#define ACTIVATION_sigmoid(x) sigmoid(x)
#define ACTIVATION_silu(x) ((x) * sigmoid(x))
#define ACTIVATION_gelu(x) ((x) * sigmoid((x) * ((x) * (x) * 0.0713548163f + 1.59576912f)))
#define ACTIVATION_gelu_erf(x) ((x) * normal_cdf(x))
#define ACTIVATION_gelu_quick(x) ((x) * sigmoid((x) * 1.702f))

// For kernels/unpack.py. byte_fields is a field of each byte, moved down by `shift`, or up if that is negative.
#define byte_fields(bits, shift, mask) (((shift) < 0 ? bits << -(shift) : bits >> (shift)) & mask * 0x01010101u)
#define signed_field(bits, shift, width) (float)((int)(bits << (32 - width - shift)) >> (32 - width))
