// What kernels are written in, for a work-group of LANES work-items on any OpenCL 1.2 GPU. A vector is VECTOR values.
//
// Bit operations and conversions are spelled out for each component, since Adreno's compilers E031.38 and E031.41 turn
// those of whole vectors into garbage, and the hardware is scalar anyway. That repeats an argument, so pass variables.
{% set COMPONENTS = "xyzw"[:VECTOR] %}
{% macro each(type, pattern) -%}
    (({{ type }})({% for c in COMPONENTS %}{{ pattern.format(c=c, i=loop.index0) }}{{ ", " if not loop.last }}{% endfor %}))
{%- endmacro %}

// Kernels for one and for a few tokens must give the same bits, so the compiler may fuse nothing by itself.
#pragma OPENCL FP_CONTRACT OFF

#define floats float{{ VECTOR }}
#define ints int{{ VECTOR }}
#define words uint{{ VECTOR }}
#define codes char{{ VECTOR }}

#define KERNEL kernel __attribute__((reqd_work_group_size(LANES, 1, 1)))
#define GROUP_IDS
#define group_x (int)get_group_id(0)
#define group_y (int)get_group_id(1)
#define group_z (int)get_group_id(2)
#define lane (int)get_local_id(0)
#define sync() barrier(CLK_LOCAL_MEM_FENCE)
#define sync_global() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define take_ticket(counter) atomic_inc(counter)
#define FETCH_AHEAD(cursor, count)
#define fetch_line(pointer)

#define MAD(a, b, c) {{ "fma" if HAS_FMA else "mad" }}(a, b, c)
#define max_floats(a, b) fmax(a, b)
#define min_floats(a, b) fmin(a, b)
#define root(x) sqrt(x)
#define exponential(x) exp(fmax(fmin(x, 80.0f), -80.0f))  // never infinite or subnormal
#define normal_cdf(x) (0.5f * erfc((x) * -0.707106781f))

#define as_floats(v) as_float{{ VECTOR }}(v)
#define as_ints(v) as_int{{ VECTOR }}(v)
#define as_words(v) as_uint{{ VECTOR }}(v)
#define to_floats(v) {{ each("floats", "(float)(v).{c}") }}
#define to_ints(v) {{ each("ints", "(int)(v).{c}") }}
#define to_codes(v) {{ each("codes", "(char)(v).{c}") }}
#define IOTA {{ each("ints", "{i}") }}

#define first_value(v) (v).x
#define first_of(count, v, others) {{ each("floats", "{i} < (count) ? (v).{c} : others") }}
#define finite_or(v, others) {{ each("floats", "(as_int((v).{c}) & 0x7F800000) == 0x7F800000 ? others : (v).{c}") }}
#define count_reaching(v, bar) ({% for c in COMPONENTS %}((v).{{ c }} >= (bar)){{ " + " if not loop.last }}{% endfor %})
{% if VECTOR == 4 %}
#define sum_of(v) (((v).x + (v).y) + ((v).z + (v).w))
#define largest_of(v) fmax(fmax((v).x, (v).y), fmax((v).z, (v).w))
#define of_texel(four) four
{% else %}
#define sum_of(v) ((v).x + (v).y)
#define largest_of(v) fmax((v).x, (v).y)
#define of_texel(four) four.xy
{% endif %}
#define word_sum_of(v) sum_of(v)

// Floats may lie anywhere; halves are aligned to a whole vector. Buffers end in slack, so a load may read on.
#define load_floats(pointer) vload{{ VECTOR }}(0, pointer)
#define store_floats(value, pointer) vstore{{ VECTOR }}(value, 0, pointer)
#define store_some(v, pointer, count) { if ((count) >= VECTOR) store_floats(v, pointer); else { {% for c in COMPONENTS[:-1] %}if ((count) > {{ loop.index0 }}) (pointer)[{{ loop.index0 }}] = (v).{{ c }}; {% endfor %}} }
#define load_halves(pointer) vloada_half{{ VECTOR }}(0, (global const half *)(pointer))
#define load_half(pointer) ((floats)vload_half(0, (global const half *)(pointer)))
#define store_halves(value, pointer) vstorea_half{{ VECTOR }}_rte(value, 0, (local half *)(pointer))

// Weights and q8 blocks in plain buffers. A cursor counts in vectors of words.
#define WEIGHTS global const words *restrict
#define CURSOR global const words *
#define seek(weights, index) (weights + (index))
#define advanced(cursor, bytes) (CURSOR)at_byte(uchar, cursor, bytes)
#define fetch(weights, cursor) *(cursor)
#define fetch_inputs(inputs, cursor) *(cursor)

// Halves are widened with no arithmetic on subnormals, which some GPUs flush: many real scales are below 6.1e-5.
// The exponent is moved to the top of a float's, so that infinities and NaNs stay what they are. Read as a normal
// number n, a subnormal half is 2n - 2^-14, which is below n for no other half.
#define lifted_half(bits) as_float((bits >> 3 & 0x0FFFE000u) | 0x70000000u)
#define high_half(bits) as_float(as_uint(fmin(lifted_half(bits) * 0x1p-112f, mad(lifted_half(bits), 0x1p-111f, -0x1p-14f))) | (bits & 0x80000000u))
#define low_half(bits) high_half((bits << 16))
#define unsigned_to_float(bits) (float)(int)(bits)
#define bits_to_float(bits) as_float(bits)
#define lower_halves(a, b) ((a & 0xFFFFu) | b << 16)
#define upper_halves(a, b) (a >> 16 | (b & 0xFFFF0000u))
#define byte_times_4(bits, i) ((i ? bits >> (8 * i - 2 & 31) : bits << 2) & 1020u)
#define pack_bytes(v) ((v.x & 255u) | (v.y & 255u) << 8 | (v.z & 255u) << 16 | v.w << 24)

// dot_word(quants, inputs, sum): the sum plus the products of 4 quants with 4 signed bytes. SIGNED_DOT says whether
// the quants are read as signed.
{% if DOT == "khr" %}
#define dot_word(quants, inputs, sum) (dot_4x8packed_ss_int(quants, inputs) + sum)
{% elif DOT == "float" %}
// With no packed product, floats: exact, and faster than integer multiplies.
#define unsigned_bytes(w) (float4)((float)(w & 255u), (float)(w >> 8 & 255u), (float)(w >> 16 & 255u), (float)(w >> 24))
#define signed_bytes(w) (float4)((float)((int)(w << 24) >> 24), (float)((int)(w << 16) >> 24), (float)((int)(w << 8) >> 24), (float)((int)w >> 24))
#define dot_word(quants, inputs, sum) ((int)dot(unsigned_bytes((quants)), signed_bytes((inputs))) + sum)
{% endif %}
#define dot_four_rows(w, inputs, sums) (int4)({% for c in "xyzw" %}dot_word(w.{{ c }}, inputs, sums.{{ c }}){{ ", " if not loop.last }}{% endfor %})

// A 32-bit offset in bytes from an argument is the cheapest address on both vendors' GPUs.
#define at_byte(type, buffer, offset) (global type *)((global uchar *)(buffer) + (uint)(offset))
#define four_halves(pairs) (float4)(low_half(pairs.x), high_half(pairs.x), low_half(pairs.y), high_half(pairs.y))
#define store_four_halves(v, pointer) vstorea_half4(v, 0, pointer)
#define word_mad(a, b, c) ((a) * (b) + (c))
#define small_mad(a, b, c) word_mad(a, b, c)  // for a and b that fit 24 bits with their signs
