// dfbnet's own kernels. NVRTC compiles them at load, and the tests compile them for the CPU too,
// so they use no shared memory and no intrinsics. A block's y is an image or a row to move.

typedef unsigned char Byte;
typedef unsigned long long Size;

#define EACH(index, count) \
    for (Size index = blockIdx.x * blockDim.x + threadIdx.x; index < (count); \
         index += gridDim.x * blockDim.x)

// Passed by value, so that no list has to be uploaded first.
struct Moves {
    struct { unsigned short to, from; } rows[256];
};

struct alignas(16) Chunk {
    Size halves[2];
};

extern "C" __global__ void move_rows(Byte* target, const Byte* source, Size size, Moves moves) {
    Byte* to = target + moves.rows[blockIdx.y].to * size;
    const Byte* from = source + moves.rows[blockIdx.y].from * size;
    if (size % sizeof(Chunk) == 0) {
        EACH(index, size / sizeof(Chunk)) ((Chunk*)to)[index] = ((const Chunk*)from)[index];
    } else {
        EACH(index, size) to[index] = from[index];
    }
}

// One image's resizing, as `gpu_resizer.py` lays it out. All sides are of the upright image.
struct Resize {
    // The top left RGB pixel, and the bytes from a pixel to its right and lower neighbours.
    const Byte* origin;
    long long x_step, y_step, width, height;
    // For each pixel along a side of the result: the first pixel that it reads, the padding's
    // weight, and the pixels' weights.
    const int *across, *down;
    long long across_taps, down_taps;
    // The rows that the second pass reads, as the first leaves them.
    short* lines;
    long long first_line, line_count;
    Byte* result;
};

// What all images of a model share.
struct Preprocessing {
    long long width, height, channels;
    // The fractional bits that `lines` keeps. With none, it is also clipped, as in Pillow.
    long long kept_bits;
    // The padding's level in each channel.
    long long fill[3];
};

const int WEIGHT_BITS = 22, HEADER = 2;

__device__ long long clamped(long long value, long long low, long long high) {
    return value < low ? low : value > high ? high : value;
}

__device__ long long rounded(long long sum, long long bits) {
    return (sum + (1LL << (bits - 1))) >> bits;
}

// Pillow's conversion to mode L.
__device__ int grey(const Byte* rgb) {
    return (rgb[0] * 19595 + rgb[1] * 38470 + rgb[2] * 7471 + 0x8000) >> 16;
}

extern "C" __global__ void resize_across(const Resize* images, Preprocessing model) {
    const Resize image = images[blockIdx.y];
    EACH(index, (Size)(image.line_count * model.width)) {
        const Byte* line = image.origin + (image.first_line + (long long)index / model.width) * image.y_step;
        const int* taps = image.across + index % model.width * (image.across_taps + HEADER);
        int sums[3];
        for (int channel = 0; channel < 3; channel++) sums[channel] = taps[1] * (int)model.fill[channel];
        for (int tap = 0; tap < image.across_taps; tap++) {
            const Byte* rgb = line + clamped(taps[0] + tap, 0, image.width - 1) * image.x_step;
            const int weight = taps[HEADER + tap];
            sums[0] += weight * (model.channels == 1 ? grey(rgb) : rgb[0]);
            sums[1] += weight * rgb[1];
            sums[2] += weight * rgb[2];
        }
        for (int channel = 0; channel < 3 && channel < model.channels; channel++) {
            const long long level = rounded(sums[channel], WEIGHT_BITS - model.kept_bits);
            image.lines[index * model.channels + channel] =
                model.kept_bits ? level : clamped(level, 0, 255);
        }
    }
}

extern "C" __global__ void resize_down(const Resize* images, Preprocessing model) {
    const Resize image = images[blockIdx.y];
    const long long line_size = model.width * model.channels;
    EACH(index, (Size)(model.height * line_size)) {
        const short* column = image.lines + index % line_size;
        const int* taps = image.down + index / line_size * (image.down_taps + HEADER);
        long long sum = taps[1] * (model.fill[index % model.channels] << model.kept_bits);
        for (int tap = 0; tap < image.down_taps; tap++) {
            const long long line = clamped(taps[0] + tap, 0, image.height - 1) - image.first_line;
            sum += (long long)taps[HEADER + tap] * column[line * line_size];
        }
        image.result[index] = clamped(rounded(sum, WEIGHT_BITS + model.kept_bits), 0, 255);
    }
}
