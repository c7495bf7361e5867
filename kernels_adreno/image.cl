// Weights and activations through the texture unit, as one-dimensional images over their buffers. It has the only
// first-level cache, and takes a 32-bit index where a buffer needs 64-bit arithmetic. A texel is a vector of words.

#define WEIGHTS read_only image1d_buffer_t
#define CURSOR int
#define seek(weights, index) (index)
#define fetch(weights, cursor) of_texel(read_imageui(weights, (int)(cursor)))

#define Q8_BLOCKS read_only image1d_buffer_t
#define Q8_CURSOR int
#define seek_q8(q8, index) (index)
#define fetch_q8(q8, cursor) read_imageui(q8, (int)(cursor))
