// The primitives of the shared kernels that a CPU does on whole vectors. Its prelude has the rest.

#define first_of(count, values, others) (IOTA < (count) ? (values) : (floats)(others))
#define count_reaching(values, bar) (-int_sum_of((values) >= (bar)))
#define finite_or(values, others) ((as_ints(values) & 0x7F800000) == 0x7F800000 ? (floats)(others) : (values))
#define first_value(values) (values).s0
#define word_sum_of(values) int_sum_of(as_ints(values))

// Those of kernels/unpack.py, for one row.
#define low_half(bits) widen_half((words)(bits), 0).s0
#define high_half(bits) widen_half((words)(bits), 1).s0
#define unsigned_to_float(bits) (float)(int)(bits)
#define bits_to_float(bits) as_float(bits)
