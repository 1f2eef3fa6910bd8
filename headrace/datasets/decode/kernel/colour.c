/* Colour jitter, greyscale, blur and solarisation, as torchvision defines them on uint8 tensors.
 *
 * The image is held as three planes of floats with whole values, in plain loops that the compiler
 * vectorises. Contraction is off in the build, so every processor gives the same bytes.
 */
#include <math.h>

#include "kernel.h"

enum { MAX_RADIUS = 64 };

#define PLANES float *restrict r, float *restrict g, float *restrict b, size_t n

ALWAYS_INLINE float whole(float x) { return (float)(int)x; }

/* Comparisons of floats become branches, which keep GCC from vectorising a loop. */
ALWAYS_INLINE float least(float a, float b) { return 0.5f * (a + b - fabsf(a - b)); }
ALWAYS_INLINE float most(float a, float b) { return 0.5f * (a + b + fabsf(a - b)); }

ALWAYS_INLINE float level(float x) {
    int value = (int)x, positive = GREATER(value, 0);
    return LESSER(positive, 255);
}

ALWAYS_INLINE float luma(float r, float g, float b) {
    return whole(0.2989f * r + 0.587f * g + 0.114f * b);
}

ALWAYS_INLINE void blend_with_level(float *values, size_t n, float factor, float other) {
    for (size_t i = 0; i < n; i++) values[i] = level(factor * values[i] + (1 - factor) * other);
}

ALWAYS_INLINE float mean_luma(PLANES) {
    int64_t total = 0;
    for (size_t i = 0; i < n; i++) total += (int)luma(r[i], g[i], b[i]);
    return (double)total / n;
}

ALWAYS_INLINE void saturate(PLANES, float factor) {
    for (size_t i = 0; i < n; i++) {
        float grey = (1 - factor) * luma(r[i], g[i], b[i]);
        r[i] = level(factor * r[i] + grey);
        g[i] = level(factor * g[i] + grey);
        b[i] = level(factor * b[i] + grey);
    }
}

/* One channel of an HSV colour; `sector` is the hue in sixths, offset for that channel. */
ALWAYS_INLINE float from_hue(float sector, float value, float chroma) {
    sector -= 6 * whole(sector * (1.0f / 6));
    float fall = least(most(least(sector, 4 - sector), 0), 1);
    return level((value - chroma * fall) * (255.999f / 255));
}

ALWAYS_INLINE void turn_hue(PLANES, float turns) {
    for (size_t i = 0; i < n; i++) {
        float red = r[i], green = g[i], blue = b[i];
        float value = most(red, most(green, blue)), chroma = value - least(red, least(green, blue));
        float not_red = least(value - red, 1), not_green = least(value - green, 1); /* 0 or 1 */
        float rise = not_green * (red - green + 4 * chroma) +
                     (1 - not_green) * (blue - red + 2 * chroma);
        rise = not_red * rise + (1 - not_red) * (green - blue);
        float hue = rise / most(chroma, 1) + 6 * turns + 6;
        r[i] = from_hue(hue + 5, value, chroma);
        g[i] = from_hue(hue + 3, value, chroma);
        b[i] = from_hue(hue + 1, value, chroma);
    }
}

ALWAYS_INLINE int reflect(int i, int length) {
    return i < 0 ? -i : i >= length ? 2 * length - 2 - i : i;
}

ALWAYS_INLINE void add_pair(float *restrict sum, const float *a, const float *b, float weight,
                            int width) {
    for (int x = 0; x < width; x++) sum[x] += weight * (a[x] + b[x]);
}

/* `spare` holds a plane and a padded row. */
ALWAYS_INLINE void blur(float *planes, float *spare, int width, int height, float sigma) {
    int radius = LESSER(LESSER((int)ceilf(3 * sigma), MAX_RADIUS), LESSER(width, height) - 1);
    double bell[MAX_RADIUS + 1], total = -1;
    float weights[MAX_RADIUS + 1];
    for (int i = 0; i <= radius; i++) total += 2 * (bell[i] = exp(-0.5 * i * i / sigma / sigma));
    for (int i = 0; i <= radius; i++) weights[i] = bell[i] / total;

    size_t n = (size_t)width * height;
    float *row = spare + n + MAX_RADIUS;
    for (float *plane = planes; plane < planes + 3 * n; plane += n) {
        memcpy(spare, plane, n * sizeof(float));
        for (int y = 0; y < height; y++) {
            float *out = plane + (size_t)y * width;
            for (int x = 0; x < width; x++) row[x] = weights[0] * out[x];
            for (int i = 1; i <= radius; i++)
                add_pair(row, spare + (size_t)reflect(y - i, height) * width,
                         spare + (size_t)reflect(y + i, height) * width, weights[i], width);
            for (int i = 1; i <= radius; i++) {
                row[-i] = row[i];
                row[width - 1 + i] = row[width - 1 - i];
            }
            for (int x = 0; x < width; x++) out[x] = weights[0] * row[x] + 0.5f;
            for (int i = 1; i <= radius; i++) add_pair(out, row - i, row + i, weights[i], width);
            for (int x = 0; x < width; x++) out[x] = level(out[x]);
        }
    }
}

ALWAYS_INLINE void split(const uint8_t *restrict rgb, PLANES) {
    for (size_t i = 0; i < n; i++) r[i] = rgb[3 * i], g[i] = rgb[3 * i + 1], b[i] = rgb[3 * i + 2];
}

ALWAYS_INLINE void join(uint8_t *restrict rgb, PLANES) {
    for (size_t i = 0; i < n; i++) rgb[3 * i] = r[i], rgb[3 * i + 1] = g[i], rgb[3 * i + 2] = b[i];
}

ALWAYS_INLINE void adjust(float *r, uint8_t *rgb, int width, int height, const float *operations,
                          int count) {
    size_t n = (size_t)width * height;
    float *g = r + n, *b = g + n;
    split(rgb, r, g, b, n);
    for (; count--; operations += 2) {
        float amount = operations[1];
        switch ((int)operations[0]) {
            case BRIGHTNESS: blend_with_level(r, 3 * n, amount, 0); break;
            case CONTRAST: blend_with_level(r, 3 * n, amount, mean_luma(r, g, b, n)); break;
            case SATURATION: saturate(r, g, b, n, amount); break;
            case HUE: turn_hue(r, g, b, n, amount); break;
            case GREYSCALE: saturate(r, g, b, n, 0); break;
            case BLUR:
                if (amount > 0) blur(r, b + n, width, height, amount);
                break;
            case SOLARIZE:
                for (size_t i = 0; i < 3 * n; i++) r[i] = r[i] >= amount ? 255 - r[i] : r[i];
        }
    }
    join(rgb, r, g, b, n);
}

#ifdef WITH_AVX2
WITH_AVX2
#endif
static void adjust_fast(float *planes, uint8_t *rgb, int width, int height,
                        const float *operations, int count) {
    adjust(planes, rgb, width, height, operations, count);
}

bool adjust_colours(Workspace *workspace, uint8_t *rgb, int width, int height,
                    const float *operations, int count, bool simd) {
    size_t floats = 4 * (size_t)width * height + width + 2 * MAX_RADIUS;
    float *planes = reserve(&workspace->planes, floats * sizeof(float));
    if (!planes) return false;
    if (simd)
        adjust_fast(planes, rgb, width, height, operations, count);
    else
        adjust(planes, rgb, width, height, operations, count);
    return true;
}
