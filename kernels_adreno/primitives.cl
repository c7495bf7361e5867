// What Adreno's kernels are written in, where it differs from gpu/primitives.cl.

// Adreno multiplies signed by unsigned bytes in one instruction, and emulates the other pairings. So the inputs are
// the signed side, and signed quants get 128 added.
{% if DOT == "qcom" %}
#pragma OPENCL EXTENSION cl_qcom_dot_product8 : enable
#define dot_word(quants, inputs, sum) qcom_dot8_acc(inputs, quants, sum)
{% elif DOT == "khr" %}
// Not the saturating form, on which E031.47.18.50 crashes.
#define dot_word(quants, inputs, sum) (dot_4x8packed_su_int(inputs, quants) + sum)
{% endif %}

// A 32-bit product takes three instructions.
#define small_mad(a, b, c) as_uint(mad24(as_int(a), as_int(b), as_int(c)))

{% if HAS_HALF %}
// For halves that may lose their subnormals.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define store_four_halves(v, pointer) *(global half4 *)(pointer) = (half4)((half)v.x, (half)v.y, (half)v.z, (half)v.w)
#define four_halves(pairs) (float4)((float)as_half2(pairs.x).x, (float)as_half2(pairs.x).y, (float)as_half2(pairs.y).x, (float)as_half2(pairs.y).y)
{% endif %}

{% if IMAGE %}
// Weights and activations come through the texture unit, as one-dimensional images over their buffers. It has the only
// first-level cache, and takes a 32-bit index where a buffer needs 64-bit arithmetic. A texel is a vector of words.
#define WEIGHTS read_only image1d_buffer_t
#define CURSOR int
#define seek(weights, index) (int)(index)
#define fetch(weights, cursor) of_texel(read_imageui(weights, (int)(cursor)))
#define INPUTS read_only image1d_buffer_t
#define INPUT_CURSOR int
#define fetch_inputs(inputs, cursor) read_imageui(inputs, (int)(cursor))
{% else %}
#define INPUTS global const uint4 *restrict
#define INPUT_CURSOR global const uint4 *
{% endif %}
