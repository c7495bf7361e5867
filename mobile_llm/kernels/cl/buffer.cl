// Weights in a plain buffer. A cursor counts in vectors of words.

#define WEIGHTS global const words *restrict
#define CURSOR global const words *
#define seek(weights, index) (weights + (index))
#define fetch(weights, cursor) (*(cursor))
