/* The few calls of the CUDA driver that the runtime makes, on host memory, for machines with no GPU. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, INVALID_VALUE = 1, INVALID_CONTEXT = 201, NOT_SUPPORTED = 801 };

/* As with the real driver, a context is current only on the thread that set it. */
static __thread int current;

int cuInit(unsigned flags) { return OK; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return OK; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, "Orin", size); return OK; }
int cuGetErrorString(int status, const char **text) { *text = "stand-in error"; return OK; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = (void *)1; return OK; }
int cuCtxSetCurrent(void *context) { current = context != NULL; return OK; }
int cuStreamCreate(void **stream, unsigned flags) { *stream = (void *)7; return current ? OK : INVALID_CONTEXT; }
int cuStreamSynchronize(void *stream) { return current ? OK : INVALID_CONTEXT; }

int cuStreamDestroy_v2(void *stream) { return current ? OK : INVALID_CONTEXT; }

/* As on a Nano, pages cannot be locked. Nor can work be captured, so every engine takes the way without a graph. */
int cuMemHostRegister_v2(void *address, size_t size, unsigned flags) { return NOT_SUPPORTED; }
int cuStreamBeginCapture_v2(void *stream, int mode) { return NOT_SUPPORTED; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 76 ? 7 : 8; /* compute capability 8.7, with 8 SMs */
    return OK;
}

int cuMemAlloc_v2(void **address, size_t size) {
    if (!current) return INVALID_CONTEXT;
    if (!size) return INVALID_VALUE;
    *address = malloc(size);
    return OK;
}

int cuMemHostAlloc(void **address, size_t size, unsigned flags) { return cuMemAlloc_v2(address, size); }
int cuMemFree_v2(void *address) { free(address); return current ? OK : INVALID_CONTEXT; }
int cuMemFreeHost(void *address) { return cuMemFree_v2(address); }

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t size, void *stream) {
    memcpy(to, from, size);
    return current ? OK : INVALID_CONTEXT;
}

int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t size, void *stream) {
    return cuMemcpyHtoDAsync_v2(to, from, size, stream);
}
