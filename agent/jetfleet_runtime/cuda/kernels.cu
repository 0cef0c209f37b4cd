// The kernel before the engine, and the one after it. scripts/make-kernels turns this file into kernels.ptx.
// jetfleet_client/vision is the reference for both. This is also plain C, so that the tests can run it on a CPU.

#ifdef __CUDA__
#define KERNEL extern "C" __attribute__((global))
#define HELPER static __attribute__((device, always_inline))
#define THREAD (__nvvm_read_ptx_sreg_ctaid_x() * __nvvm_read_ptx_sreg_ntid_x() + __nvvm_read_ptx_sreg_tid_x())
#define THREADS (__nvvm_read_ptx_sreg_nctaid_x() * __nvvm_read_ptx_sreg_ntid_x())
#define TAKE_ONE(counter) __nvvm_atom_add_gen_i(counter, 1)
#define HALF __fp16
#endif

enum { FLOAT32, FLOAT16, UINT8 };

// All that can differ between two frames is read from here, so one CUDA graph serves frames of every size.
// kernels.py packs it.
typedef struct {
    const unsigned char *frame;
    void *input;
    const void *output;
    float *candidates;
    double x_scale, y_scale; // the frame's pixels for each of the input's
    int frame_width, frame_height, step, red, green, blue, nv12;
    int left, top, width, height;
    int input_width, input_height, batch, channels, bgr, nhwc, input_type, pillow, pad;
    float scale, mean[3], std[3];
    int rows, columns, transposed, first_score, end_score, objectness, output_type;
    float threshold;
} Job;

typedef struct {
    int c[3];
} Rgb;

HELPER int clamp(int value, int low, int high) { return value < low ? low : value > high ? high : value; }

HELPER Rgb pixel(const Job *job, int x, int y) {
    const unsigned char *at = job->frame + (y * job->frame_width + x) * job->step;
    if (!job->nv12) return (Rgb){{at[job->red], at[job->green], at[job->blue]}};
    const unsigned char *chroma = job->frame + (job->frame_height + y / 2) * job->frame_width + (x & ~1);
    int luma = clamp(*at - 16, 0, 255) * 1220542 + (1 << 19), u = chroma[0] - 128, v = chroma[1] - 128;
    return (Rgb){{clamp((luma + 1673527 * v) >> 20, 0, 255), clamp((luma - 852492 * v - 409993 * u) >> 20, 0, 255),
                  clamp((luma + 2116026 * u) >> 20, 0, 255)}};
}

typedef struct {
    int first, second, weight; // of the second, in 11 bits
} Pair;

HELPER Pair two_nearest(int at, double scale, int length) {
    float centre = (float)((at + 0.5) * scale - 0.5);
    int first = (int)__builtin_floorf(centre);
    return (Pair){clamp(first, 0, length - 1), clamp(first + 1, 0, length - 1),
                  (int)__builtin_rintf((centre - first) * 2048)};
}

HELPER Rgb as_opencv(const Job *job, int x, int y) {
    Pair across = two_nearest(x, job->x_scale, job->frame_width), down = two_nearest(y, job->y_scale, job->frame_height);
    Rgb a = pixel(job, across.first, down.first), b = pixel(job, across.second, down.first);
    Rgb c = pixel(job, across.first, down.second), d = pixel(job, across.second, down.second), blended;
    for (int i = 0; i < 3; i++) {
        int upper = (a.c[i] * (2048 - across.weight) + b.c[i] * across.weight) >> 4;
        int lower = (c.c[i] * (2048 - across.weight) + d.c[i] * across.weight) >> 4;
        blended.c[i] = ((upper * (2048 - down.weight) >> 16) + (lower * down.weight >> 16) + 2) >> 2;
    }
    return blended;
}

typedef struct {
    int first, count;
    float offset, slope; // the first source's distance from the centre, and the weight that a pixel of distance costs
} Span;

HELPER Span covered(int at, double scale, int length) {
    double centre = (at + 0.5) * scale, reach = scale > 1 ? scale : 1;
    int first = clamp((int)(centre - reach + 0.5), 0, length - 1);
    int end = clamp((int)(centre + reach + 0.5), first + 1, length);
    return (Span){first, end - first, (float)(first + 0.5 - centre), 1 / (float)reach};
}

HELPER float weight_of(Span span, int index) {
    float weight = 1 - __builtin_fabsf((span.offset + index) * span.slope);
    return weight > 0 ? weight : 0;
}

HELPER Rgb as_pillow(const Job *job, int x, int y) {
    Span across = covered(x, job->x_scale, job->frame_width), down = covered(y, job->y_scale, job->frame_height);
    float sum[3] = {0, 0, 0}, total = 0;
    for (int row = 0; row < down.count; row++) {
        float row_sum[3] = {0, 0, 0}, row_total = 0, row_weight = weight_of(down, row);
        for (int column = 0; column < across.count; column++) {
            Rgb source = pixel(job, across.first + column, down.first + row);
            float weight = weight_of(across, column);
            for (int i = 0; i < 3; i++) row_sum[i] += source.c[i] * weight;
            row_total += weight;
        }
        // Pillow rounds each row to bytes before it blends the rows.
        for (int i = 0; i < 3; i++) sum[i] += (int)(row_sum[i] / row_total + 0.5f) * row_weight;
        total += row_weight;
    }
    return (Rgb){{(int)(sum[0] / total + 0.5f), (int)(sum[1] / total + 0.5f), (int)(sum[2] / total + 0.5f)}};
}

HELPER void store(const Job *job, long pixel_index, int channel, int level) {
    long pixels = job->input_width * job->input_height;
    long at = job->nhwc ? pixel_index * job->channels + channel : channel * pixels + pixel_index;
    float value = (level * job->scale - job->mean[channel]) / job->std[channel];
    for (int item = 0; item < job->batch; item++, at += pixels * job->channels) {
        if (job->input_type == FLOAT32) ((float *)job->input)[at] = value;
        else if (job->input_type == FLOAT16) ((HALF *)job->input)[at] = (HALF)value;
        else ((unsigned char *)job->input)[at] = level;
    }
}

// Colour, resize, pad, normalise, layout and type. Each thread makes one pixel of the input.
KERNEL void prepare_frame(const Job *given) {
    const Job copy = *given, *job = &copy;
    int index = THREAD;
    if (job->rows)
        for (int i = index; i <= job->columns; i += THREADS) job->candidates[i] = 0;
    if (index >= job->input_width * job->input_height) return;
    int x = index % job->input_width - job->left, y = index / job->input_width - job->top;
    Rgb rgb = {{job->pad, job->pad, job->pad}};
    if (x >= 0 && y >= 0 && x < job->width && y < job->height)
        rgb = job->pillow ? as_pillow(job, x, y) : as_opencv(job, x, y);
    if (job->channels == 1) {
        store(job, index, 0, (rgb.c[0] * 19595 + rgb.c[1] * 38470 + rgb.c[2] * 7471 + 32768) >> 16);
        return;
    }
    store(job, index, 0, job->bgr ? rgb.c[2] : rgb.c[0]);
    store(job, index, 1, rgb.c[1]);
    store(job, index, 2, job->bgr ? rgb.c[0] : rgb.c[2]);
}

HELPER float cell(const Job *job, int row, int column) {
    int at = job->transposed ? column * job->rows + row : row * job->columns + column;
    return job->output_type == FLOAT32 ? ((const float *)job->output)[at] : (float)((const HALF *)job->output)[at];
}

// Copy the rows in which some class reaches the threshold, each after its number. There is room for all of them.
// They follow one more row, which holds their count as an int, and then NaN if any value of the output is not finite.
KERNEL void pick_candidates(const Job *given) {
    const Job copy = *given, *job = &copy;
    for (int row = THREAD; row < job->rows; row += THREADS) {
        float factor = job->objectness ? cell(job, row, job->first_score - 1) : 1, zero_if_finite = 0;
        int reaches = 0;
#pragma unroll 8
        for (int column = 0; column < job->columns; column++) {
            float value = cell(job, row, column);
            zero_if_finite += value * 0;
            reaches |= (column >= job->first_score) & (column < job->end_score) & (value * factor >= job->threshold);
        }
        if (zero_if_finite != 0) job->candidates[1] = zero_if_finite;
        if (!reaches) continue;
        float *kept = job->candidates + (TAKE_ONE((int *)job->candidates) + 1) * (job->columns + 1);
        kept[0] = row;
#pragma unroll 8
        for (int column = 0; column < job->columns; column++) kept[column + 1] = cell(job, row, column);
    }
}
