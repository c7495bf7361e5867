// One group sorts a step's choices by expert. Each choice gets a row, `sources` each row's token, and each expert's
// rows become tiles of at most MOST_ROWS, from a multiple of ALIGN on. The order within an expert changes no bit.

KERNEL void sort_choices(GROUP_IDS global const int *step, global int *choices, global int *sources, global int *tiles) {
    local int counts[COUNT], first_rows[COUNT], first_tiles[COUNT + 1];
    const int made = step[STEP_TOKENS] * USED;
    for (int slot = lane; slot < COUNT; slot += LANES) counts[slot] = 0;
    sync();
    for (int i = lane; i < made; i += LANES)
        choices[i * TILE_WORDS + TILE_FIRST] = take_ticket(counts + choices[i * TILE_WORDS + TILE_SLOT]);
    sync();
    if (lane == 0) {
        int row = 0, tile = 0;
        for (int slot = 0; slot < COUNT; slot++) {
            first_rows[slot] = row, first_tiles[slot] = tile;
            row += CEIL_DIV(counts[slot], ALIGN) * ALIGN, tile += CEIL_DIV(counts[slot], MOST_ROWS);
        }
        first_tiles[COUNT] = tile;
    }
    sync();
    for (int i = lane; i < made; i += LANES) {
        global int *choice = choices + i * TILE_WORDS;
        choice[TILE_FIRST] += first_rows[choice[TILE_SLOT]];
        sources[choice[TILE_FIRST]] = choice[TILE_SOURCE];
    }
    for (int slot = lane; slot < COUNT; slot += LANES) {
        global int *tile = tiles + first_tiles[slot] * TILE_WORDS;
        for (int done = 0; done < counts[slot]; done += MOST_ROWS, tile += TILE_WORDS) {
            tile[TILE_ROWS] = MIN(counts[slot] - done, MOST_ROWS), tile[TILE_SLOT] = slot;
            tile[TILE_FIRST] = tile[TILE_SOURCE] = first_rows[slot] + done;
        }
    }
    const int launched = MIN(made, COUNT + made / MOST_ROWS);
    for (int i = first_tiles[COUNT] + lane; i < launched; i += LANES) tiles[i * TILE_WORDS + TILE_ROWS] = 0;
}
