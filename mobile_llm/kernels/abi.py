"""The constants that the host and the kernels must agree on. Every program begins with them, as macros."""

# The step buffer, int32, which the host writes for each batch: a header, an entry for each token, then the page tables.
STEP_TOKENS = 0  # how many tokens there are
STEP_OUTPUTS = 1  # how many of them the head takes
STEP_SEQUENCES = 2  # how many sequences they belong to; the tokens of each lie together
STEP_HEADER = 4  # words

# The entry of token i.
TOKEN_ID = 0  # negative if the host gives its embedding
TOKEN_POSITION = 1
OUTPUT_TOKEN = 2  # the index of the head's i-th token
FIRST_TOKEN = 3  # the index of the i-th sequence's first token
TOKEN_AHEAD = 4  # how many later tokens it sees, in layers that attend both ways within a picture
TOKEN_ROPE_LAG = 5  # a word for each of ROPE_POSITIONS: by how much that is less than TOKEN_POSITION
# One word for each Retention of the program. If that is paged, the page of a position is the ushort of the step buffer
# at [this word + position / PAGE]. If not, this word is the sequence's page.
TOKEN_PAGES = 8
TOKEN_WORDS = 12

PAGE = 64  # positions in a page of the KV cache
ROPE_POSITIONS = 3  # of a token: time, row and column
ROPE_STEP = 64  # a RoPE angle is the sum of one for position % ROPE_STEP and one for position / ROPE_STEP

# 32 activations as int8 are a q8 block: 8 words of values, then the block's metadata. They lie as [block][token].
Q8_SCALE = 8  # float
Q8_SUM = 9  # of the 32 values
Q8_FIRST_SUM = 10  # of the first 16
Q8_FLOAT_SUM = 11
Q8_WORDS = 12

# The forms in which a kernel can write its result.
AS_FLOATS = 1
AS_Q8 = 2

# A mixture's tokens are sorted by expert, with a row for each choice. A tile is some rows of one expert.
TILE_ROWS = 0  # how many; 0 in a tile that is not needed
TILE_FIRST = 1  # the first of them
TILE_SLOT = 2  # that holds the expert's weights
TILE_SOURCE = 3  # the first row of their input
TILE_WORDS = 4

# The head's highest logits: see ops/top_peaks.cl and ops/top_select.cl.
TOP_CANDIDATES = 64  # the fewest that go to the host
TOP_BINS = 256
TOP_PARTS = 16
TOP_SLOTS = 128  # of two words; the last slot has these:
TOP_BEST = 2 * TOP_SLOTS - 2  # a token with the highest logit
TOP_GUESS = 2 * TOP_SLOTS - 1  # the token that was drafted to follow; see runtime/relay.py

MACROS = {name: value for name, value in list(globals().items()) if name.isupper()}
