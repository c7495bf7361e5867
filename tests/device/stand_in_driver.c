/* A vendor's OpenCL 1.2 library as an old phone has it, over the real runtime that the loader at RUNTIME reaches.
 * It has no ICD entry point, lacks the functions of later versions, and its handles point at nothing, so that a loader
 * which looked for a dispatch table in one would crash.
 *   -DPIXEL       exports only enableOpenCL and loadOpenCLPointer
 *   -DHANG        never finishes loading
 *   -DCRASH       crashes when asked for its platforms
 *   -DDEPENDENT   needs another library */
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long word;
enum { DEVICE_NOT_FOUND = -1, TYPE_CPU = 2, TYPE_GPU = 4 };
static void *runtime;

static word flip(word handle) { return handle ? handle ^ 1UL << 62 : 0; } /* theirs to ours, and back */
static void flip_all(word list, unsigned count) {
    for (unsigned i = 0; list && i < count; i++) ((word *)list)[i] = flip(((word *)list)[i]);
}
static word flipped(word list, unsigned count, word *copy) {
    if (!list) return 0;
    flip_all((word)memcpy(copy, (void *)list, count * sizeof(word)), count);
    return (word)copy;
}
static word answer(const void *value, word size, word out, word written) {
    if (out) memcpy((void *)out, value, size);
    if (written) *(word *)written = size;
    return 0;
}

#define WORDS word a, word b, word c, word d, word e, word f, word g, word h, word i, word j
#define REAL ((word (*)(word, ...))dlsym(runtime, __func__))
#define TEXT(value) answer(value, sizeof value, d, e)
#define ONE(list) flipped(list, 1, (word[1]){0})
#define RETURN_WITH_EVENT(event, call) word result = call; flip_all(event, 1); return result

#ifdef PIXEL
#pragma GCC visibility push(hidden)
#endif
word clGetPlatformIDs(WORDS) {
#ifdef CRASH
    raise(SIGSEGV);
#endif
    /* The tests hide the runtime from the ICD loader with this variable. */
    setenv("OCL_ICD_VENDORS", DRIVER, 1);
    runtime = dlopen(RUNTIME, RTLD_NOW);
    word status = REAL(b ? 1 : 0, b, c);
    if (c) *(unsigned *)c = 1;
    return flip_all(b, 1), status;
}
word clGetPlatformInfo(WORDS) {
    if ((unsigned)b == 0x0901) return TEXT("OpenCL 1.2 QUALCOMM");
    if ((unsigned)b == 0x0902) return TEXT("QUALCOMM Snapdragon(TM)");
    return (unsigned)b == 0x0904 ? TEXT("") : REAL(flip(a), b, c, d, e);
}
word clGetDeviceIDs(WORDS) {
    if (b != TYPE_GPU) return DEVICE_NOT_FOUND;
    word status = REAL(flip(a), TYPE_CPU, c, d, e);
    return flip_all(d, c), status;
}
word clGetDeviceInfo(WORDS) {
    if ((unsigned)b == 0x1000) return answer(&(word){TYPE_GPU}, sizeof(word), d, e);
    if ((unsigned)b == 0x102B) return TEXT("QUALCOMM Adreno(TM)");
    if ((unsigned)b == 0x102F) return TEXT("OpenCL 1.2 Adreno(TM) 505");
    if ((unsigned)b == 0x1030) return TEXT("cl_qcom_priority_hint cl_qcom_perf_hint");
    word status = REAL(flip(a), b, c, d, e);
    return flip_all(d, (unsigned)b == 0x1031), status;
}
word clCreateContext(WORDS) {
    for (word *hint = (word *)a; hint && *hint; hint += 2) printf("hint %lX=%lX\n", hint[0], hint[1]), fflush(stdout);
    return a && getenv("REFUSE_HINTS") ? 0 : flip(REAL(0, 1, ONE(c), d, e, f));
}
word clGetContextInfo(WORDS) {
    word status = REAL(flip(a), b, c, d, e);
    return flip_all(d, (unsigned)b == 0x1081), status;
}
word clCreateCommandQueue(WORDS) { return flip(REAL(flip(a), flip(b), c, d)); }
word clGetCommandQueueInfo(WORDS) {
    word status = REAL(flip(a), b, c, d, e);
    return flip_all(d, (unsigned)b == 0x1090 || (unsigned)b == 0x1091), status;
}
word clCreateBuffer(WORDS) { return flip(REAL(flip(a), b, c, d, e)); }
word clGetMemObjectInfo(WORDS) { return REAL(flip(a), b, c, d, e); }
word clCreateProgramWithSource(WORDS) { return flip(REAL(flip(a), b, c, d, e)); }
word clCreateProgramWithBinary(WORDS) { return flip(REAL(flip(a), 1, ONE(c), d, e, f, g)); }
word clBuildProgram(WORDS) { return REAL(flip(a), b, ONE(c), d, e, f); }
word clGetProgramInfo(WORDS) {
    word status = REAL(flip(a), b, c, d, e);
    return flip_all(d, (unsigned)b == 0x1161 || (unsigned)b == 0x1163), status;
}
word clGetProgramBuildInfo(WORDS) { return REAL(flip(a), flip(b), c, d, e, f); }
word clCreateKernel(WORDS) { return flip(REAL(flip(a), b, c)); }
word clGetKernelInfo(WORDS) {
    word status = REAL(flip(a), b, c, d, e);
    return flip_all(d, (unsigned)b == 0x1193 || (unsigned)b == 0x1194), status;
}
word clSetKernelArg(WORDS) { return REAL(flip(a), b, c, c == sizeof(word) ? ONE(d) : d); }
word clEnqueueNDRangeKernel(WORDS) { RETURN_WITH_EVENT(i, REAL(flip(a), flip(b), c, d, e, f, 0, 0UL, i)); }
word clEnqueueMapBuffer(WORDS) { RETURN_WITH_EVENT(i, REAL(flip(a), flip(b), c, d, e, f, 0, 0UL, i, j)); }
word clEnqueueUnmapMemObject(WORDS) { RETURN_WITH_EVENT(f, REAL(flip(a), flip(b), c, 0, 0UL, f)); }

#define ON_HANDLE(name) word name(WORDS) { return REAL(flip(a)); }
#define COUNTED(kind) ON_HANDLE(clRetain##kind) ON_HANDLE(clRelease##kind)
ON_HANDLE(clFinish)
COUNTED(Device) COUNTED(Context) COUNTED(CommandQueue) COUNTED(MemObject) COUNTED(Program) COUNTED(Kernel) COUNTED(Event)

#ifdef PIXEL
#pragma GCC visibility pop
static int enabled;
void enableOpenCL(void) { enabled = 1; }
void *loadOpenCLPointer(const char *name) {
#define OFFER(function) if (enabled && !strcmp(name, #function)) return function;
#include "offered.h"
    return NULL;
}
#endif

#ifdef HANG
__attribute__((constructor)) static void hang(void) { for (;;) pause(); }
#endif

#ifdef DEPENDENT
void graphics_common(void);
__attribute__((constructor)) static void start(void) { graphics_common(); }
#endif
