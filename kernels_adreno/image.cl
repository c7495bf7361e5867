// Weights and activations through the texture unit, as one-dimensional images over their buffers. It has the only
// first-level cache, and takes a 32-bit index where a buffer needs 64-bit arithmetic. A texel is a vector of words.

#define WEIGHTS read_only image1d_buffer_t
#define CURSOR int
#define seek(weights, index) (index)
#define fetch(weights, cursor) of_texel(read_imageui(weights, (int)(cursor)))

#define RECORDS read_only image1d_buffer_t
#define RECORD_CURSOR int
#define seek_record(records, index) (index)
#define fetch_record(records, cursor) read_imageui(records, (int)(cursor))
