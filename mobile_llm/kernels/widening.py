"""Prefill at the int8 peak: products are summed in int32 along a span of columns, under one scale for each side.

Activations: a token's outliers are set apart, and meet the exact weights in float. The rest are rounded to int8.
Weights: a row's quants are widened to int8 under the scale of the span's loudest group. If that group stands far above
most, the quiet ones would lose their bits, so they get a further pass under a scale of their own.
docs/contributing/cpu-kernels.md has the reasons.
"""

SPAN = 256  # columns under one scale; 256 * 127 * 127 is just under 2^22
OUTLIER_RATIO = 16  # an outlier is above this many times its token's mean magnitude
# On a CPU, for a norm's result: its large values recur in a few columns, whose exact weights stay at hand.
NORM_OUTLIER_RATIO = 8
# A row's span takes a further pass if its peak is above this many times the geometric mean of its groups' peaks.
# The groups that far below the peak are then the quiet ones.
QUIET_RATIO = 6
# The error that a sound device may show in one sum, as a share of the sum's usual size. Rounding both sides to int8
# leaves a noise of about 0.011, and this is seven deviations.
NOISE_LIMIT = 0.08

# On a CPU, activations are [span][tile of tokens]. A tile has its codes as [run of 8 columns][token][8], then each
# token's scale (float), then the sum of its codes (int). After all the spans, each token has a list of its outliers:
# their number and an unused word, then for each its column (int) and its value (float).
TILE_TOKENS = 8
TILE_BYTES = TILE_TOKENS * (SPAN + 8)

MACROS = {"SPAN": SPAN, "LEAST_OUTLIER_RATIO": NORM_OUTLIER_RATIO, "QUIET_RATIO": QUIET_RATIO}
MACROS |= {"TILE_TOKENS": TILE_TOKENS, "TILE_BYTES": TILE_BYTES}


def spans_bytes(cols: int, tokens: int) -> int:
    """With the lists of outliers. Fewer than cols / r values can be r times the mean."""
    tiles = -(-tokens // TILE_TOKENS)
    return tiles * (-(-cols // SPAN) * TILE_BYTES + TILE_TOKENS * 8 * (cols // NORM_OUTLIER_RATIO + 2))
