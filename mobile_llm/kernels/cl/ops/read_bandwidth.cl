// Adds up memory and does nothing else. A group reads 4 * `steps` * LANES vectors that lie together. A step takes four
// rows of LANES vectors, `gap` apart, then moves on by `stride`: that makes one stream, or four side by side.

KERNEL void read_bandwidth(GROUP_IDS global const words *restrict memory, int steps, int gap, int stride,
                           global uint *sums) {
    global const words *at = memory + (group_x * 4 * steps * LANES + lane);
    words sum = 0;
    for (int step = 0; step < steps; step++, at += stride) {
        {% for row in range(4) %}
        FETCH_AHEAD(at + {{ row }} * gap, 1);
        sum += at[{{ row }} * gap];
        {% endfor %}
    }
    sums[group_x * LANES + lane] = word_sum_of(sum);
}
