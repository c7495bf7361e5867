// Weights through the texture unit, which leaves the load unit and its cache to the activations. A one-dimensional
// image holds only 65536 texels here, so the buffer is seen as lines of IMAGE_LINE bytes. A texel is a vector of words.

#define LINE_TEXELS (IMAGE_LINE / (4 * VECTOR))
#define WEIGHTS read_only image2d_t
#define CURSOR uint
#define seek(weights, index) (index)
#define fetch(weights, cursor) of_texel(read_imageui(weights, (int2)((uint)(cursor) % LINE_TEXELS, (uint)(cursor) / LINE_TEXELS)))
