/* The native input path: from JPEG, PNG or WebP bytes to resized crops in a batch.
 *
 * Only the files that include module.h know of Python, so the rest also builds alone, for fuzzing
 * and for other processors. Nothing here reports a reason for failing: the caller hands any image
 * that the kernel declines to Pillow, which either decodes it or says what is wrong with it.
 */
#ifndef HEADRACE_KERNEL_H
#define HEADRACE_KERNEL_H

#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <jpeglib.h>

#ifndef JCS_EXTENSIONS
#error "The kernel needs libjpeg-turbo; these headers belong to another libjpeg."
#endif

#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))
#define ROUND_UP(value, unit) (((value) + (unit) - 1) / (unit) * (unit))

#if defined(__x86_64__)
#define WITH_AVX2 __attribute__((target("avx2,bmi,bmi2,movbe")))
#define WITH_AVX512 \
    __attribute__((target("avx512bw,avx512vl,avx512vbmi,avx512vbmi2,avx512vnni,bmi,bmi2,movbe")))
#endif

/* ---- Memory that a thread keeps from one image to the next ---- */

typedef struct {
    void *data;
    size_t capacity;
} Scratch;

/* Room for `size` bytes, or NULL. Earlier contents are lost when it grows. */
static inline void *reserve(Scratch *scratch, size_t size) {
    if (size > scratch->capacity) {
        free(scratch->data);
        size += size / 4;
        scratch->data = calloc(size, 1);
        scratch->capacity = scratch->data ? size : 0;
    }
    return scratch->data;
}

/* ---- formats.c, and a file or two for each format ---- */

typedef struct Workspace Workspace;
typedef struct Header Header;

enum { NO_BACKGROUND = -1 };
/* PNG and WebP are held whole, in memory that a thread keeps. Larger ones are left to Pillow. */
enum { MOST_WHOLE_PIXELS = 1 << 24 };

typedef struct {
    bool exif_rotation, reduce, simd;
    int background; /* 0xRRGGBB, or NO_BACKGROUND to drop the alpha channel */
    bool avx512;    /* only with `simd` */
} Options;

typedef struct {
    int left, top, right, bottom;
} Region;

/* Receives up to BAND_ROWS RGBX rows; `pixels` is the region's left edge in row `top`. */
typedef void (*RowSink)(void *context, const uint8_t *pixels, size_t stride, int top, int rows);

/* What is asked of a decoder: `region` of the image at 1 / `reduction` scale, which only JPEG
 * has, with `slack` readable bytes after each band. */
typedef struct {
    Region region;
    int reduction;
    size_t slack;
    Options options;
    RowSink sink;
    void *context;
} Order;

typedef bool Decoder(Workspace *workspace, const uint8_t *data, size_t size, const Header *header,
                     const Order *order);

struct Header {
    int width, height; /* as stored */
    int orientation;   /* EXIF's 1 to 8, or 0 if it is stated in a way that only Pillow can judge */
    Decoder *decode;
    /* The rest is JPEG's. */
    int mcu_width, mcu_height; /* in pixels */
    size_t size_offset;        /* where the frame header gives the height and width */
    bool single_scan;          /* sequential, with every component interleaved */
    bool multi_picture;        /* MPO: holds offsets that rewriting the file would break */
};

bool read_header(const uint8_t *data, size_t size, Header *header);
bool read_jpeg_header(const uint8_t *data, size_t size, Header *header);
bool read_png_header(const uint8_t *data, size_t size, Header *header);
bool read_webp_header(const uint8_t *data, size_t size, Header *header);
Decoder decode_jpeg;
/* Lay `count` RGBA pixels over the background, in place. */
void flatten(uint8_t *rgba, int count, int background);

typedef struct {
    struct jpeg_error_mgr manager;
    jmp_buf escape;
} Trap;

/* An error manager that jumps to `trap->escape` on libjpeg's errors and on its warnings. */
struct jpeg_error_mgr *set_trap(Trap *trap);

/* ---- seek_points.c ---- */

/* All that is needed to start decoding at one MCU. */
typedef struct __attribute__((packed)) {
    uint32_t bit; /* in the scan without its stuffing */
    uint16_t predictions[3];
} SeekPoint;

typedef struct {
    uint64_t low, high, size;
} FileHash;

FileHash hash_file(const uint8_t *data, size_t size);
/* A file has `capacity` points, of which the first few are known. Returns how many. */
int recall_points(FileHash file, SeekPoint *points, int capacity);
void remember_points(FileHash file, const SeekPoint *points, int known, int capacity);
/* Those in memory. Returns how many bytes that frees. */
size_t forget_points(void);

/* ---- seek_store.c ---- */

enum { STORE_INDEX_BYTES = 32 << 20 };

/* Two descriptors of one file, the second with O_APPEND. No room for new records is granted yet. */
void use_store(int file, int file_to_append);
/* Grants room. Returns whether less than `low` is left, and there is or has been a use for more. */
bool store_wants_room(int64_t granted, int64_t low, bool has_use);
int load_points(FileHash file, SeekPoint *points, int capacity);
bool save_points(FileHash file, const SeekPoint *points, int known, int capacity);

/* ---- scan.c ---- */

/* Overruns are noticed between MCUs. One MCU is at most 10 blocks of 64 symbols of 31 bits. */
enum { OVERRUN = 4096 };

typedef struct {
    Scratch stream_memory, segment_memory;
    const uint8_t *stream;
    size_t *segments; /* where each restart segment starts in it, and the last ends */
} Scan;

/* False unless the bytes from `at` are `expected` segments and then the image's end. */
bool split_scan(Scan *scan, const uint8_t *at, const uint8_t *end, int expected, Options options);

/* ---- idct_avx2.c, idct_avx512.c, ycc.c ---- */

enum { RUN = 4 };

/* `run` is RUN blocks side by side, in 8 rows. The first `count` go to `out` as samples, from
 * `column` on, and are left zeroed. */
typedef void InverseDct(JCOEF *run, const UINT16 *steps, JSAMPARRAY out, size_t column, int count);
InverseDct inverse_dct_avx2, inverse_dct_avx512;

typedef void ColourConversion(j_decompress_ptr info, JSAMPIMAGE planes, JDIMENSION row,
                              JSAMPARRAY out, int rows);
ColourConversion convert_ycc_avx2 /* of rows of at least 16 pixels */, convert_ycc_avx512;

/* ---- entropy.c ---- */

typedef struct Entropy Entropy;

/* A rectangle of MCUs within an image of `across` by `down`. */
typedef struct {
    int left, top, width, across, down;
} McuWindow;

Entropy *entropy_create(void);
void entropy_destroy(Entropy *entropy);
/* Make `info` receive the MCUs of `window`, decoded from the scan that starts at `scan`. */
bool entropy_attach(Entropy *entropy, j_decompress_ptr info, const uint8_t *file,
                    const uint8_t *scan, const uint8_t *end, McuWindow window, Options options);
/* After a decode that succeeded: keep the seek points that it passed. */
void entropy_finish(Entropy *entropy);

/* ---- resample.c, resample_simd.c, resample_avx512.c ---- */

enum { BILINEAR, BICUBIC };
enum { WEIGHT_BITS = 22, TAP_GROUP = 4, STRIP = 16 };

/* How one axis of an output comes from a crop of the upright image. */
typedef struct {
    int origin, length; /* the crop */
    int resized;        /* its length after resizing */
    int offset, count;  /* the part of that which is kept; what lies outside is black */
    bool flipped;       /* reverse the output */
    int extent;         /* the length of the whole image */
    bool mirrored;      /* the stored pixels run the other way */
    int reduction;      /* they are decoded at 1 / reduction of their size */
} Mapping;

typedef struct {
    int count, taps;  /* outputs, and weights per output */
    int first, last;  /* the decoded pixels that any output reads: first <= pixel < last */
    int spread;       /* how far apart any four outputs start, from a multiple of four on */
    int32_t *starts;  /* per output, its first decoded pixel, counted from `first` */
    int32_t *lengths; /* per output, how many of its weights count */
    int32_t *weights;
    int16_t *halves; /* per group of taps, the weights' high parts and then their low bytes */
    Scratch memory;
} Axis;

bool plan_axis(Axis *axis, Mapping mapping, int filter);

typedef struct {
    /* RGBX rows to RGB rows. Reads up to `taps` + STRIP pixels, and writes up to ROW_SLACK bytes,
     * past the end of each row. */
    void (*across)(const Axis *axis, const uint8_t *in, size_t in_stride, uint8_t *out,
                   size_t out_stride, int rows);
    /* One output row of `bytes` bytes, from the rows that start at `in`. */
    void (*down)(const Axis *axis, int row, const uint8_t *in, size_t stride, uint8_t *out,
                 size_t bytes);
} Resampler;

enum { ROW_SLACK = 16 };
extern const Resampler PORTABLE_RESAMPLER, SIMD_RESAMPLER, AVX512_RESAMPLER;
/* "avx2" or "neon" where this processor can run SIMD_RESAMPLER, otherwise NULL. */
const char *simd_name(void);
bool has_avx512(void);

/* ---- render.c ---- */

/* A row of the array that datasets/transforms/geometry.py makes. */
typedef struct {
    int32_t x, y, width, height, resized_width, resized_height, left, top, flip;
} Placement;

typedef struct {
    Placement placement;
    int width, height, filter;
    uint8_t *pixels; /* height x width x 3 */
} View;

/* One view's resize, under way. */
typedef struct {
    Axis across, down;
    bool down_first, upside_down;
    Scratch rows; /* `capacity` rows that wait to be resized down, from row `held_from` on */
    size_t stride;
    int capacity, held_from, finished;
    uint8_t *pixels;
} Pass;

enum { MAX_VIEWS = 64, BAND_ROWS = 16 };

struct Workspace {
    Entropy *entropy;
    Scratch band, turned, planes, joined, whole;
    Pass passes[MAX_VIEWS];
};

Workspace *workspace_create(void);
void workspace_destroy(Workspace *workspace);

bool render_file(Workspace *workspace, const uint8_t *data, size_t size, const View *views,
                 int count, Options options);
bool render_pixels(Workspace *workspace, const uint8_t *rgb, int width, int height,
                   const View *views, int count, Options options);

/* ---- colour.c ---- */

enum { KEEP, BRIGHTNESS, CONTRAST, SATURATION, HUE, GREYSCALE, BLUR, SOLARIZE };

/* Apply `count` (operation, amount) pairs to an RGB image, in place. */
bool adjust_colours(Workspace *workspace, uint8_t *rgb, int width, int height,
                    const float *operations, int count, bool simd);

/* ---- policy.c ---- */

enum {
    IDENTITY, WARP, SCALE_BRIGHTNESS, SCALE_COLOUR, SCALE_CONTRAST, SCALE_SHARPNESS, KEEP_BITS,
    INVERT_FROM, AUTOCONTRAST, EQUALIZE, ERASE
};
enum { POLICY_OPERATION = 7 }; /* doubles: one of those codes, and its amounts */

bool apply_policy(Workspace *workspace, uint8_t *rgb, int width, int height,
                  const double *operations, int count, bool simd);

/* ---- random.c ---- */

/* The first two work in place. */
void make_keys(uint64_t *positions, size_t count, uint64_t key);
void swap_or_not(int64_t *indices, size_t count, uint64_t length, const uint64_t *keys, int rounds);
/* For each key, the `each` numbers in [0, 1) that follow the first `drawn`. */
void draw_uniform(const uint64_t *keys, size_t count, uint64_t drawn, size_t each, double *out);
/* `numbers` is two rows of `tries` + 1: for the area and the aspect, and last for the corner. */
void choose_crop(const int32_t size[2], const double *numbers, int tries, const double scale[2],
                 const double ratio[2], int32_t crop[4]);

/* ---- tile.c ---- */

/* The same coefficients with a restart marker about every `tile_width` pixels. The caller frees
 * the result. */
uint8_t *tile_jpeg(const uint8_t *data, size_t size, int tile_width, size_t *tiled_size);

#endif
