/* 8-bit PNGs that are not interlaced. libdeflate inflates them, at twice zlib's speed, and the
 * filters are undone only above and to the left of the region's far corner.
 *
 * A chunk that could change what Pillow makes of the file, or make it refuse, declines the file.
 */
#include "kernel.h"

#ifdef HAVE_LIBDEFLATE
#include <libdeflate.h>
#include <strings.h>

enum { GREY = 0, COLOUR = 2, INDEXED = 3, GREY_ALPHA = 4, COLOUR_ALPHA = 6 };
enum { SIGNATURE = 8, FRAMING = 12, COLOUR_TYPE = 25, LARGEST_PROFILE = 1 << 19 };
static const int CHANNELS[] = {1, 0, 3, 1, 2, 0, 4};

typedef struct {
    const uint8_t *body;
    size_t size;
} Chunk;

static uint32_t big_endian(const uint8_t *at) {
    return (uint32_t)at[0] << 24 | at[1] << 16 | at[2] << 8 | at[3];
}

static bool is(Chunk chunk, const char *type) { return !memcmp(chunk.body - 4, type, 4); }

/* Steps to the next chunk, from one with no body for the first. False if the file ends in it. */
static bool advance(Chunk *chunk, const uint8_t *data, size_t size) {
    size_t at = chunk->body ? (size_t)(chunk->body - data) + chunk->size + 4 : SIGNATURE;
    if (size - at < FRAMING || big_endian(data + at) > size - at - FRAMING) return false;
    *chunk = (Chunk){data + at + 8, big_endian(data + at)};
    return true;
}

/* Pillow looks for an orientation in texts too, and keeps its own facts under their keywords. */
static bool is_plain_text(Chunk chunk) {
    static const char *const taken[] = {"exif", "Raw ", "XML:", "xmp", "transparency", "interlace",
                                        "bbox", "default_image"};
    for (size_t i = 0; i < sizeof taken / sizeof *taken; i++) {
        size_t length = strlen(taken[i]);
        if (chunk.size >= length && !strncasecmp((const char *)chunk.body, taken[i], length))
            return false;
    }
    return true;
}

static bool is_harmless(Chunk chunk) {
    if (is(chunk, "tEXt")) return is_plain_text(chunk);
    return (is(chunk, "gAMA") && chunk.size == 4) || (is(chunk, "cHRM") && chunk.size == 32) ||
           (is(chunk, "sRGB") && chunk.size == 1) || (is(chunk, "pHYs") && chunk.size == 9) ||
           is(chunk, "iCCP") || is(chunk, "bKGD") || is(chunk, "sBIT") || is(chunk, "tIME");
}

static bool decode_png(Workspace *, const uint8_t *, size_t, const Header *, const Order *);

bool read_png_header(const uint8_t *data, size_t size, Header *header) {
    Chunk chunk = {0};
    if (size < SIGNATURE || memcmp(data, "\x89PNG\r\n\x1a\n", SIGNATURE) ||
        !advance(&chunk, data, size) || !is(chunk, "IHDR") || chunk.size != 13)
        return false;
    uint64_t width = big_endian(chunk.body), height = big_endian(chunk.body + 4);
    int type = data[COLOUR_TYPE], runs = 0;
    if (!width || !height || width * height > MOST_WHOLE_PIXELS || chunk.body[8] != 8 ||
        type > COLOUR_ALPHA || !CHANNELS[type] || memcmp(chunk.body + 10, "\0\0\0", 3))
        return false;
    *header = (Header){.width = width, .height = height, .orientation = 1, .decode = decode_png};
    for (bool was_data = false; advance(&chunk, data, size); was_data = is(chunk, "IDAT")) {
        if (is(chunk, "IEND")) return runs == 1;
        bool is_palette = type == INDEXED && !runs && (is(chunk, "PLTE") || is(chunk, "tRNS"));
        if (is(chunk, "IDAT"))
            runs += !was_data;
        else if (!is_palette && !is_harmless(chunk))
            return false;
    }
    return false;
}

typedef struct {
    uint8_t entries[256][4];
    size_t count, alphas;
} Palette;

static bool read_palette(Chunk chunk, Palette *palette) {
    if (is(chunk, "tRNS")) {
        if (palette->alphas || !chunk.size || chunk.size > palette->count) return false;
        palette->alphas = chunk.size;
        for (size_t i = 0; i < chunk.size; i++) palette->entries[i][3] = chunk.body[i];
        return true;
    }
    if (palette->count || chunk.size % 3 || chunk.size > 3 * 256) return false;
    palette->count = chunk.size / 3;
    memset(palette->entries, 255, sizeof palette->entries);
    for (size_t i = 0; i < palette->count; i++) memcpy(palette->entries[i], chunk.body + 3 * i, 3);
    return true;
}

static bool has_sound_profile(Workspace *workspace, struct libdeflate_decompressor *inflater,
                              Chunk chunk) {
    const uint8_t *end = chunk.body + chunk.size, *at = memchr(chunk.body, 0, chunk.size);
    size_t size;
    return at && end - at > 2 && !at[1] && reserve(&workspace->whole, LARGEST_PROFILE) &&
           !libdeflate_zlib_decompress(inflater, at + 2, end - at - 2, workspace->whole.data,
                                       LARGEST_PROFILE, &size);
}

/* The filtered rows, after one row of zeros. The stream's own checksum covers the pixels. */
static uint8_t *inflate_rows(Workspace *workspace, struct libdeflate_decompressor *inflater,
                             const uint8_t *data, size_t size, size_t stride, int height,
                             Palette *palette) {
    uint8_t *joined = reserve(&workspace->joined, size);
    size_t length = 0;
    Chunk chunk = {0};
    while (joined && advance(&chunk, data, size) && !is(chunk, "IEND")) {
        if (is(chunk, "IDAT")) {
            memcpy(joined + length, chunk.body, chunk.size);
            length += chunk.size;
        } else if (libdeflate_crc32(0, chunk.body - 4, chunk.size + 4) !=
                       big_endian(chunk.body + chunk.size) ||
                   ((is(chunk, "PLTE") || is(chunk, "tRNS")) && !read_palette(chunk, palette)) ||
                   (is(chunk, "iCCP") && !has_sound_profile(workspace, inflater, chunk))) {
            return NULL;
        }
    }
    uint8_t *rows = joined ? reserve(&workspace->whole, stride * (height + 1) + 8) : NULL;
    if (!rows ||
        libdeflate_zlib_decompress(inflater, joined, length, rows + stride, stride * height, NULL))
        return NULL;
    memset(rows, 0, stride);
    for (int y = 1; y <= height; y++)
        if (rows[y * stride] > 4) return NULL;
    return rows + stride;
}

/* A pixel's channels, side by side. Lanes past the last channel hold nothing of use. */
typedef int16_t Levels __attribute__((vector_size(16)));
typedef uint8_t Bytes __attribute__((vector_size(8)));

ALWAYS_INLINE Levels load(const uint8_t *at) {
    Bytes bytes;
    memcpy(&bytes, at, sizeof bytes);
    return __builtin_convertvector(bytes, Levels);
}

ALWAYS_INLINE Levels either(Levels condition, Levels yes, Levels no) {
    return no ^ (condition & (yes ^ no));
}

ALWAYS_INLINE Levels distance(Levels value) { return (value ^ (value >> 15)) - (value >> 15); }

ALWAYS_INLINE Levels paeth(Levels left, Levels up, Levels corner) {
    Levels to_left = distance(up - corner), to_up = distance(left - corner);
    Levels to_corner = distance(up - corner - corner + left);
    Levels further = either(to_up > to_corner, corner, up);
    return either((to_left > to_up) | (to_left > to_corner), further, left);
}

ALWAYS_INLINE void unfilter_pixels(uint8_t *row, const uint8_t *above, size_t bytes, int filter,
                                   int channels) {
    Levels left = {0}, corner = {0};
    for (size_t x = 0; x < bytes; x += channels) {
        Levels up = load(above + x);
        Levels guess = filter == 1 ? left : filter == 3 ? (left + up) >> 1 : paeth(left, up, corner);
        left = (load(row + x) + guess) & 255;
        corner = up;
        Bytes pixel = __builtin_convertvector(left, Bytes);
        memcpy(row + x, &pixel, channels);
    }
}

ALWAYS_INLINE void unfilter_as(uint8_t *row, const uint8_t *above, size_t bytes, int channels) {
    if (row[-1] == 1) unfilter_pixels(row, above, bytes, 1, channels);
    if (row[-1] == 3) unfilter_pixels(row, above, bytes, 3, channels);
    if (row[-1] == 4) unfilter_pixels(row, above, bytes, 4, channels);
}

static void unfilter(uint8_t *restrict row, const uint8_t *restrict above, size_t bytes,
                     int channels) {
    if (row[-1] == 2)
        for (size_t x = 0; x < bytes; x++) row[x] += above[x];
    else if (channels == 1) unfilter_as(row, above, bytes, 1);
    else if (channels == 2) unfilter_as(row, above, bytes, 2);
    else if (channels == 3) unfilter_as(row, above, bytes, 3);
    else unfilter_as(row, above, bytes, 4);
}

/* False for an index that the palette lacks, to which Pillow's releases give different colours. */
static bool to_rgba(const uint8_t *restrict in, uint8_t *restrict out, int count, int type,
                    const Palette *palette) {
    if (type == COLOUR_ALPHA) memcpy(out, in, 4 * (size_t)count);
    for (int x = 0; type == COLOUR && x < count; x++) memcpy(out + 4 * x, in + 3 * x, 4);
    for (int x = 0; type == GREY && x < count; x++) memset(out + 4 * x, in[x], 4);
    for (int x = 0; type == GREY_ALPHA && x < count; x++) {
        memset(out + 4 * x, in[2 * x], 3);
        out[4 * x + 3] = in[2 * x + 1];
    }
    for (int x = 0; type == INDEXED && x < count; x++) {
        if (in[x] >= palette->count) return false;
        memcpy(out + 4 * x, palette->entries[in[x]], 4);
    }
    return true;
}

static bool decode_png(Workspace *workspace, const uint8_t *data, size_t size,
                       const Header *header, const Order *order) {
    Region region = order->region;
    int type = data[COLOUR_TYPE], channels = CHANNELS[type], width = region.right - region.left;
    size_t stride = 1 + (size_t)header->width * channels, band_stride = 4 * (size_t)width;
    Palette palette = {.count = 0};
    struct libdeflate_decompressor *inflater = libdeflate_alloc_decompressor();
    if (!inflater) return false;
    uint8_t *row = inflate_rows(workspace, inflater, data, size, stride, header->height, &palette);
    libdeflate_free_decompressor(inflater);
    uint8_t *band = reserve(&workspace->band, band_stride * BAND_ROWS + order->slack);
    if (!row || !band) return false;

    for (int y = 0, held = 0; y < region.bottom; y++, row += stride) {
        unfilter(row + 1, row + 1 - stride, (size_t)region.right * channels, channels);
        if (y < region.top) continue;
        uint8_t *out = band + held++ * band_stride;
        if (!to_rgba(row + 1 + (size_t)region.left * channels, out, width, type, &palette))
            return false;
        if (type >= INDEXED) flatten(out, width, order->options.background);
        if (held == BAND_ROWS || y + 1 == region.bottom) {
            order->sink(order->context, band, band_stride, y + 1 - held, held);
            held = 0;
        }
    }
    return true;
}

#else

bool read_png_header(const uint8_t *data, size_t size, Header *header) { return false; }

#endif
