// Adreno multiplies signed by unsigned bytes in one instruction, and emulates the other pairings. So the inputs are
// the signed side, and Q8_0's and IQ4's quants get 128 added.

#if defined(DOT_QCOM)
#pragma OPENCL EXTENSION cl_qcom_dot_product8 : enable
#define SIGNED_DOT 0
#define dot_word(quants, inputs, sum) qcom_dot8_acc(inputs, quants, sum)
#elif defined(DOT_KHR)
// Not the saturating form, on which E031.47.18.50 crashes.
#define SIGNED_DOT 0
#define dot_word(quants, inputs, sum) (dot_4x8packed_su_int(inputs, quants) + (sum))
#endif
