// The work between two matrix products, on one run of SIZE values of one token. Each stage is optional:
//     BRANCH_NORM   y = norm(y) * y_weight
//     ADD           x = (x + y * y_scale) * scale, kept in `stream`
//     NORM          x = norm(x) * weight; if CENTRED, x = norm(x - mean(x)) * weight + bias
// and x goes out in FORMS. If HEAD, the tokens are those that the head takes.

#define EACH_VECTOR for (int i = lane * VECTOR; i < SIZE; i += LANES * VECTOR)
#define left(i) (SIZE % 32 ? SIZE - (i) : 32)

INLINE float group_sum(floats terms, local float *shared) {
    sync();
    shared[lane] = sum_of(terms);
    sync();
    float sum = 0.0f;
    for (int i = 0; i < LANES; i++) sum += shared[i];
    return sum;
}

INLINE float inverse_rms(floats squares, local float *shared, float eps) {
    float sum = group_sum(squares, shared);
    return 1.0f / root(sum / SIZE + eps) + (sum - sum);  // an overflow must not pass as 0
}

KERNEL void norm(GROUP_IDS global const int *step, global const float *x, int x_at, int x_stride,
                 global const float *y, int y_at, int y_stride, global const float *y_weight, float y_eps,
                 float y_scale, float scale, global float *stream, int stream_stride,
                 global const float *weight, global const float *bias, float eps, RESULT) {
    local float shared[LANES];
    int token = group_y, column = group_x * SIZE;
    x += x_at + (HEAD ? token_entry(token, OUTPUT_TOKEN) : token) * x_stride + column;
    floats sums = 0.0f, squares = 0.0f;
#if ADD
    y += y_at + token * y_stride + column;
    stream += token * stream_stride + column;
#if BRANCH_NORM
    EACH_VECTOR squares = MAD(load_some(y + i, left(i)), load_some(y + i, left(i)), squares);
    y_scale *= inverse_rms(squares, shared, y_eps);
    squares = 0.0f;
#endif
#endif
#if ADD || NORM
    EACH_VECTOR {
        floats value = load_some(x + i, left(i));
#if ADD
        floats branch = load_some(y + i, left(i));
        value = MAD(BRANCH_NORM ? branch * load_floats(y_weight + i) : branch, (floats)y_scale, value) * scale;
        store_some(value, stream + i, left(i));
#endif
        if (CENTRED) sums += value;
        else squares = MAD(value, value, squares);
    }
#endif
#if ADD
    x = stream;
    sync_global();
#endif
#if CENTRED
    // The variance takes a second pass: a difference of two means would cancel when the mean is large.
    float mean = group_sum(sums, shared) / SIZE;
    EACH_VECTOR {
        floats deviation = IOTA < left(i) ? load_floats(x + i) - mean : (floats)0.0f;
        squares = MAD(deviation, deviation, squares);
    }
#define normed(i) (IOTA < left(i) ? MAD((load_floats(x + i) - mean) * factor, load_floats(weight + i), load_floats(bias + i)) : (floats)0.0f)
#else
#define normed(i) load_some(x + i, left(i)) * factor * load_floats(weight + i)
#endif
    float factor = NORM ? inverse_rms(squares, shared, eps) : 1.0f;
    for (int block = lane * 32; FORMS && block < SIZE; block += LANES * 32) {
        floats values[PER_BLOCK];
        EACH_OF(v, PER_BLOCK,
            int i = block + v * VECTOR;
            values[v] = NORM ? normed(i) : load_some(x + i, left(i)))
        emit(FORMS, values, token, column + block, left(block));
    }
}
