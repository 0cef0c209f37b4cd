/* The few calls of the CUDA driver that the runtime makes, on host memory, for machines with no GPU.
 * The kernels are the real source, run one thread after another.
 *
 * As it is, pages cannot be locked, as on a Nano, and no work can be captured. With -DGRAPHS both work, and a graph
 * runs on a thread of its own. With -DWRONG_KERNELS the first kernel swaps red and blue.
 */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static __thread int thread, threads;
#define KERNEL static
#define HELPER static
#define THREAD thread
#define THREADS threads
#define TAKE_ONE(counter) (*(counter))++
#define HALF _Float16
#include "../../agent/jetfleet_runtime/cuda/kernels.cu"

enum { OK = 0, INVALID_VALUE = 1, INVALID_CONTEXT = 201, NOT_READY = 600, NOT_SUPPORTED = 801, MAX_STEPS = 64 };
#ifdef GRAPHS
#define IF_GRAPHS OK
#else
#define IF_GRAPHS NOT_SUPPORTED
#endif

typedef struct {
    void *to;
    const void *from;
    size_t size;
    void (*kernel)(const Job *);
    int (*engine)(void);
} Step;

typedef struct {
    int count;
    Step steps[MAX_STEPS];
} Steps;

typedef struct {
    Steps *captured, *graph, behind;
    pthread_t runner;
    _Atomic int done, status;
} Stream;

/* As with the real driver, a context is current only on the thread that set it. */
static __thread int current;
#define REQUIRE_CONTEXT if (!current) return INVALID_CONTEXT

static int take(const Step *step) {
    if (step->engine) return step->engine();
    if (!step->kernel) return memcpy(step->to, step->from, step->size), OK;
    Job job = *(const Job *)step->from;
#ifdef WRONG_KERNELS
    job.bgr = !job.bgr;
#endif
    threads = step->size;
    for (thread = threads - 1; thread >= 0; thread--) step->kernel(&job); /* backwards, as no order is promised */
    return OK;
}

static int enqueue(Stream *stream, Step step) {
    REQUIRE_CONTEXT;
    Steps *later = stream->captured ? stream->captured : stream->graph ? &stream->behind : NULL;
    if (!later) return take(&step);
    later->steps[later->count++] = step;
    return OK;
}

static void *run_graph(void *given) {
    Stream *stream = given;
    for (int i = 0; i < stream->graph->count; i++) stream->status |= take(&stream->graph->steps[i]);
    stream->done = 1;
    return NULL;
}

int cuInit(unsigned flags) { return OK; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return OK; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, "Orin", size); return OK; }
int cuGetErrorString(int status, const char **text) { *text = "stand-in error"; return OK; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = (void *)1; return OK; }
int cuCtxSetCurrent(void *context) { current = context != NULL; return OK; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 76 ? 7 : 8; /* compute capability 8.7, with 8 SMs */
    return OK;
}

int cuStreamCreate(Stream **stream, unsigned flags) { REQUIRE_CONTEXT; *stream = calloc(1, sizeof **stream); return OK; }
int cuStreamDestroy_v2(Stream *stream) { REQUIRE_CONTEXT; if (stream->graph) abort(); free(stream); return OK; }

int cuStreamSynchronize(Stream *stream) {
    REQUIRE_CONTEXT;
    if (stream->graph) pthread_join(stream->runner, NULL);
    for (int i = 0; i < stream->behind.count; i++) take(&stream->behind.steps[i]);
    stream->graph = NULL, stream->behind.count = 0;
    return stream->status;
}

int cuStreamQuery(Stream *stream) { return stream->graph && !stream->done ? NOT_READY : cuStreamSynchronize(stream); }

int cuMemHostRegister_v2(void *address, size_t size, unsigned flags) { REQUIRE_CONTEXT; return IF_GRAPHS; }
int cuMemHostUnregister(void *address) { if (!current) abort(); return OK; }

int cuStreamBeginCapture_v2(Stream *stream, int mode) {
    if (IF_GRAPHS == OK) stream->captured = calloc(1, sizeof(Steps));
    return IF_GRAPHS;
}

int cuStreamEndCapture(Stream *stream, Steps **graph) { *graph = stream->captured, stream->captured = NULL; return OK; }
int cuGraphInstantiateWithFlags(Steps **made, Steps *graph, unsigned long long flags) { *made = graph; return OK; }
int cuGraphDestroy(Steps *graph) { return OK; }
int cuGraphExecDestroy(Steps *graph) { free(graph); return OK; }

int cuGraphLaunch(Steps *graph, Stream *stream) {
    REQUIRE_CONTEXT;
    if (stream->graph) abort(); /* two requests on one runner */
    stream->graph = graph, stream->done = 0;
    return pthread_create(&stream->runner, NULL, run_graph, stream);
}

/* For the stand-in for TensorRT. Returns 0, having done nothing, unless the stream is capturing. */
int capture_engine(Stream *stream, int (*engine)(void)) {
    return stream->captured && enqueue(stream, (Step){.engine = engine}) == OK;
}

int cuMemAlloc_v2(void **address, size_t size) {
    REQUIRE_CONTEXT;
    if (!size) return INVALID_VALUE;
    *address = malloc(size);
    return OK;
}

int cuMemHostAlloc(void **address, size_t size, unsigned flags) { return cuMemAlloc_v2(address, size); }
int cuMemFree_v2(void *address) { REQUIRE_CONTEXT; free(address); return OK; }
int cuMemFreeHost(void *address) { return cuMemFree_v2(address); }

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t size, Stream *stream) {
    return enqueue(stream, (Step){to, from, size});
}

int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t size, Stream *stream) {
    return enqueue(stream, (Step){to, from, size});
}

int cuModuleLoadData(void **module, const char *ptx) { REQUIRE_CONTEXT; return strstr(ptx, ".entry") ? OK : INVALID_VALUE; }

int cuModuleGetFunction(void **function, void *module, const char *name) {
    *function = strcmp(name, "prepare_frame") ? pick_candidates : prepare_frame;
    return OK;
}

int cuLaunchKernel(void *kernel, int blocks, int y, int z, int each, int each_y, int each_z, int shared, Stream *stream,
                   void ***arguments, void *more) {
    return enqueue(stream, (Step){.kernel = kernel, .from = **arguments, .size = blocks * each});
}
