// Runs the CPU kernels as an AArch64 program with no C library, for QEMU. tests/support/emulated_arm.py drives it.
//
// Standard input is a file, which is mapped at BASE and begins with a Header. Each byte from the socket on standard
// output starts the table of launches, and is sent back when that is done. Several processes on one file act as threads.
// If the header has a range of groups, the program runs those of the first launch, and ends.

typedef unsigned long size_t;
typedef struct { long size, threads; const long *table; int *counters; long first, last; } Header;

void run_launches(const long *table, int *counters, int threads);
void run_groups(const long *launch, int first, int last);

enum { READ = 63, WRITE = 64, EXIT = 93, MMAP = 222, READ_WRITE = 3, SHARED_FIXED = 0x11 };

static long call(long number, long a, long b, long c, long d) {
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
    register long x3 __asm__("x3") = d, x4 __asm__("x4") = 0, x5 __asm__("x5") = 0;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
    return x0;
}

// The compiler calls these two by itself. They take 32 bytes at a time, as a C library's would.
typedef volatile char Run __attribute__((vector_size(32), aligned(1)));

void *memset(void *to, int byte, size_t count) {
    for (; count >= 32; count -= 32) *(Run *)((char *)to + count - 32) = (Run){0} + (char)byte;
    while (count--) ((volatile char *)to)[count] = (char)byte;
    return to;
}

void *memcpy(void *to, const void *from, size_t count) {
    for (; count >= 32; count -= 32) *(Run *)((char *)to + count - 32) = *(Run *)((const char *)from + count - 32);
    while (count--) ((volatile char *)to)[count] = ((const char *)from)[count];
    return to;
}

void _start(void) {
    const Header *header = (const Header *)BASE;
    char byte;
    call(MMAP, BASE, sizeof *header, READ_WRITE, SHARED_FIXED);
    call(MMAP, BASE, header->size, READ_WRITE, SHARED_FIXED);
    if (header->last) run_groups(header->table, (int)header->first, (int)header->last);
    else while (call(READ, 1, (long)&byte, 1, 0) == 1) {
        run_launches(header->table, header->counters, (int)header->threads);
        call(WRITE, 1, (long)&byte, 1, 0);
    }
    call(EXIT, 0, 0, 0, 0);
}
