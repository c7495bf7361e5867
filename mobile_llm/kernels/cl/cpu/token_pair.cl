// The q8 blocks of two tokens, in the registers that arm_pairs.cl wants for one type of weights. They lie as [block][pair].
// A run is words j and j + 2 of each token's codes, for j = 0, 1, 4 and 5. The other values are each token's twice.

#define TokenPair TokenPair  // so that it is renamed with the rest of a type's definitions
typedef struct {
    sixteen runs[4];
    simd starts[GROUPS][2];  // the bits of ROUNDER, less what the quants' offset adds; loads cost less than moves
    quad scales;
    quad sums[GROUPS * HAS_MINIMUM];  // of the codes
} TokenPair;
#define PAIRS (Q8_TOKENS / 2)
