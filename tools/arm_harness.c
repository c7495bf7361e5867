// Runs the CPU kernels as an AArch64 program with no C library, for QEMU. tests/support/emulated_arm.py drives it.
//
// Standard input is a file, which is mapped at BASE and begins with a Header. Each byte from the socket on standard
// output starts one walk, and is sent back when the walk is done. Several processes on one file act as threads.

typedef unsigned long size_t;
typedef struct { long size, threads; const long *table; int *tallies; } Header;

void walk_on_thread(const long *table, int *tallies, int threads);

enum { READ = 63, WRITE = 64, EXIT = 93, MMAP = 222, READ_WRITE = 3, SHARED_FIXED = 0x11 };

static long call(long number, long a, long b, long c, long d) {
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
    register long x3 __asm__("x3") = d, x4 __asm__("x4") = 0, x5 __asm__("x5") = 0;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
    return x0;
}

// The compiler calls these two by itself.
void *memset(void *to, int byte, size_t count) {
    while (count--) ((volatile char *)to)[count] = (char)byte;
    return to;
}

void *memcpy(void *to, const void *from, size_t count) {
    while (count--) ((volatile char *)to)[count] = ((const char *)from)[count];
    return to;
}

void _start(void) {
    const Header *header = (const Header *)BASE;
    char byte;
    call(MMAP, BASE, sizeof *header, READ_WRITE, SHARED_FIXED);
    call(MMAP, BASE, header->size, READ_WRITE, SHARED_FIXED);
    while (call(READ, 1, (long)&byte, 1, 0) == 1) {
        walk_on_thread(header->table, header->tallies, (int)header->threads);
        call(WRITE, 1, (long)&byte, 1, 0);
    }
    call(EXIT, 0, 0, 0, 0);
}
