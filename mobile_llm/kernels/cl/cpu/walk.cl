// Runs a list of launches on however many threads call it. Every work-group of the list has a number; a thread
// waits until all those of earlier launches are done, and claims the next few. Nobody waits for a thread that holds
// no work, so threads may be slow, come late, or not come at all.
//
// table:   for each launch ENTRY longs: the number after its last group, its kernel, groups along x and y, then
//          its arguments. A launch with kernel -1 ends the list.
// tallies: groups claimed, and a cache line further on, groups done.

#define DONE 32
#define SPINS 16000  // before a waiting thread gives its core away: the thread that it waits for may need it

// 50 microseconds, by system call, since PoCL links no C library.
INLINE void nap(void) {
    long pause[2] = {0, 50000};
#if defined(__linux__) && defined(__x86_64__)
    long call = 35;
    __asm__ volatile("syscall" : "+a"(call) : "D"(pause), "S"(0L) : "rcx", "r11", "memory");
#elif defined(__linux__) && defined(__aarch64__)
    __asm__ volatile("mov x0, %0; mov x1, xzr; mov x8, 101; svc 0" : : "r"(pause) : "x0", "x1", "x8", "memory");
#endif
}

INLINE void await(int *tallies, int goal) {
    for (int spins = 0; __atomic_load_n(tallies + DONE, __ATOMIC_ACQUIRE) < goal; spins++) {
        if (spins < SPINS) relax();
        else nap();
    }
}

KERNEL void walk(const long *launch, int *tallies, int threads) {
    int begin = 0;
    for (int next = 0;; next = __atomic_load_n(tallies, __ATOMIC_RELAXED)) {
        while (launch[1] >= 0 && next >= launch[0]) begin = launch[0], launch += ENTRY;
        await(tallies, begin);
        if (launch[1] < 0) return;
        // Long runs first, for the prefetcher; short ones last, so that all finish together. The first run is short
        // enough that even among many cores, one at half the others' speed does not keep them waiting.
        int count = GREATER(1, (launch[0] - next) / (2 * threads - 1)), across = launch[2], down = launch[3];
        if (!__atomic_compare_exchange_n(tallies, &next, next + count, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) continue;
        for (int group = next - begin; group < next - begin + count; group++)
            run_group(launch[1], group % across, group / across % down, group / across / down, launch + 4);
        __atomic_fetch_add(tallies + DONE, count, __ATOMIC_RELEASE);
    }
}

#ifdef POCL
kernel void walk_on_pocl(ulong table, ulong tallies, int threads) { walk((const long *)table, (int *)tallies, threads); }
#else
void walk_on_thread(const long *table, int *tallies, int threads) { walk(table, tallies, threads); }
#endif
