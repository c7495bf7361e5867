// Copies a token's input to the row of each of its choices, as RUNS runs of RUN vectors: its q8 blocks, or its floats.

KERNEL void spread_rows(GROUP_IDS global const int *choices, global const uint4 *x, int next_token, int x_next_run,
                        global uint4 *rows, int next_row, int next_run) {
    x += group_y * next_token;
    for (int rank = 0; rank < USED; rank++) {
        global uint4 *row = rows + choices[(group_y * USED + rank) * TILE_WORDS + TILE_FIRST] * next_row;
        for (int i = lane; i < RUNS * RUN; i += LANES) row[i / RUN * next_run + i % RUN] = x[i / RUN * x_next_run + i % RUN];
    }
}
