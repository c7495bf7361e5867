// What Mali's kernels are written in, where it differs from gpu/primitives.cl.

// Arm's products take two vectors of one sign, so quants are signed. The Mali-G52 lacks the accumulating one.
{% if DOT == "arm_acc" %}
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_accumulate_int8 : enable
#define dot_word(quants, inputs, sum) arm_dot_acc(as_char4(quants), as_char4(inputs), sum)
{% elif DOT == "arm" %}
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
#define dot_word(quants, inputs, sum) (arm_dot(as_char4(quants), as_char4(inputs)) + sum)
{% endif %}

{% if DOT in ("arm_acc", "arm") %}
// A product with one 4 picks a byte and makes it an offset in a table of words, in one instruction.
#define byte_times_4(bits, i) {{ "arm_dot_acc" if DOT == "arm_acc" else "arm_dot" }}(as_uchar4(bits), (uchar4)(4 * (i == 0), 4 * (i == 1), 4 * (i == 2), 4 * (i == 3)){{ ", 0u" if DOT == "arm_acc" }})
{% endif %}

{% if MATRIX %}
#pragma OPENCL EXTENSION cl_arm_matrix_multiply : enable
{% endif %}

{% if HAS_HALF %}
// Mali keeps subnormals, and converts either half of a register in one instruction.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define store_four_halves(v, pointer) *(global half4 *)(pointer) = (half4)((half)v.x, (half)v.y, (half)v.z, (half)v.w)
#define low_half(bits) (float)as_half2(bits).x
#define high_half(bits) (float)as_half2(bits).y
{% endif %}

{% if IMAGE %}
// Weights come through the texture unit, which leaves the load unit and its cache to the activations. A one-dimensional
// image holds only 65536 texels here, so the buffer is seen as lines of IMAGE_LINE bytes. A texel is a vector of words.
{% set texels = IMAGE_LINE // (4 * VECTOR) %}
#define WEIGHTS read_only image2d_t
#define CURSOR uint
#define seek(weights, index) (index)
#define advanced(cursor, bytes) (cursor + (bytes) / (4 * VECTOR))
#define fetch(weights, cursor) of_texel(read_imageui(weights, (int2)((cursor) % {{ texels }}u, (cursor) / {{ texels }}u)))
{% endif %}
