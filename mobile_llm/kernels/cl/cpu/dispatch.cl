// Runs a list of launches on however many threads call it. Every work-group of the list has a number, and each
// launch is cut into one share for each thread. A thread waits until the groups of earlier launches are done, works
// through its own share, then helps with the others'. Nobody waits for a thread that holds no work, so threads may be
// slow, come late, or not come at all.
//
// table:   for each launch ENTRY longs: the number after its last group, its kernel, groups along x and y, then
//          its arguments. A launch with kernel -1 ends the list.
// counters: zeros at first, COUNTER_INTS ints apart so that no two share a cache line.

#define ARRIVED counters
#define DONE (counters + COUNTER_INTS)
#define CLAIMED(share) (counters + (2 + (share)) * COUNTER_INTS)  // the number after the last group claimed
#define SPINS 16000  // before a waiting thread gives its core away: the thread that it waits for may need it

// 50 microseconds, by system call, so that the program needs no C library.
INLINE void nap(void) {
    long pause[2] = {0, 50000};
#if defined(__linux__) && defined(__x86_64__)
    long call = 35;
    __asm__ volatile("syscall" : "+a"(call) : "D"(pause), "S"(0L) : "rcx", "r11", "memory");
#elif defined(__linux__) && defined(__aarch64__)
    __asm__ volatile("mov x0, %0; mov x1, xzr; mov x8, 101; svc 0" : : "r"(pause) : "x0", "x1", "x8", "memory");
#endif
}

INLINE void await(int *counters, int goal) {
    for (int spins = 0; __atomic_load_n(DONE, __ATOMIC_ACQUIRE) < goal; spins++) {
        if (spins < SPINS) relax();
        else nap();
    }
}

__attribute__((noinline, visibility("hidden"))) TARGET void run_groups(const long *launch, int first, int last) {
    int across = launch[2], down = launch[3];
    for (int group = first; group < last; group++)
        run_group(launch[1], group % across, group / across % down, group / across / down, launch + 4);
}

// Runs what is left of the groups from `first` to `last`, and returns how many that was. A third at a time: a thread
// reads one long stream of weights, yet never holds so much that a little core keeps the big ones waiting.
INLINE int run_share(const long *launch, int begin, int first, int last, int *claimed) {
    int done = 0;
    for (;;) {
        int seen = __atomic_load_n(claimed, __ATOMIC_RELAXED), next = MAX(seen, first), count = MAX(1, (last - next) / 3);
        if (next >= last) return done;
        if (!__atomic_compare_exchange_n(claimed, &seen, next + count, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) continue;
        run_groups(launch, next - begin, next - begin + count);
        done += count;
    }
}

KERNEL void dispatch(const long *launch, int *counters, int threads) {
    int own = __atomic_fetch_add(ARRIVED, 1, __ATOMIC_RELAXED), begin = 0;
    for (; await(counters, begin), launch[1] >= 0; begin = launch[0], launch += ENTRY) {
        int groups = launch[0] - begin, done = 0;
        for (int turn = 0; turn < threads; turn++) {
            int share = (own + turn) % threads;
            done += run_share(launch, begin, begin + groups * share / threads, begin + groups * (share + 1) / threads, CLAIMED(share));
        }
        if (done) __atomic_fetch_add(DONE, done, __ATOMIC_RELEASE);
    }
}

void run_launches(const long *table, int *counters, int threads) { dispatch(table, counters, threads); }
