// Arm's products take two vectors of one sign, so quants are signed. The Mali-G52 lacks the accumulating one.

#if defined(DOT_ARM_ACC)
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_accumulate_int8 : enable
#define SIGNED_DOT 1
#define dot_word(quants, inputs, sum) arm_dot_acc(as_char4(quants), as_char4(inputs), sum)
#elif defined(DOT_ARM)
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
#define SIGNED_DOT 1
#define dot_word(quants, inputs, sum) (arm_dot(as_char4(quants), as_char4(inputs)) + (sum))
#endif
