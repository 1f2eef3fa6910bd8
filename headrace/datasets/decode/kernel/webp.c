/* Still WebP images, through libwebp, which turns only the region into pixels. */
#include "kernel.h"

#ifdef HAVE_LIBWEBP
#include <webp/decode.h>

/* Subsampled colour is interpolated from its neighbours, and a crop starts at an even pixel. */
enum { MARGIN = 2 };

static size_t little_endian(const uint8_t *at) {
    return (size_t)at[3] << 24 | at[2] << 16 | at[1] << 8 | at[0];
}

static bool decode_webp(Workspace *workspace, const uint8_t *data, size_t size,
                        const Header *header, const Order *order) {
    WebPDecoderConfig config;
    if (!WebPInitDecoderConfig(&config) || WebPGetFeatures(data, size, &config.input)) return false;
    Region region = order->region;
    int left = GREATER(region.left - MARGIN, 0) & ~1;
    /* libwebp skips the rows of alpha above a crop, though their filter predicts from above. */
    int top = config.input.has_alpha ? 0 : GREATER(region.top - MARGIN, 0) & ~1;
    /* To the last row, so that a corrupt file is declined whichever crop is asked for. */
    int width = LESSER(region.right + MARGIN, header->width) - left, height = header->height - top;
    size_t stride = 4 * (size_t)width;
    uint8_t *pixels = reserve(&workspace->whole, stride * height + order->slack);
    config.options.use_cropping = true;
    config.options.crop_left = left;
    config.options.crop_top = top;
    config.options.crop_width = width;
    config.options.crop_height = height;
    config.output.colorspace = MODE_RGBA;
    config.output.is_external_memory = true;
    config.output.u.RGBA = (WebPRGBABuffer){pixels, stride, stride * height};
    if (!pixels || WebPDecode(data, size, &config) != VP8_STATUS_OK) return false;

    pixels += (region.top - top) * stride + 4 * (region.left - left);
    for (int y = region.top; y < region.bottom; y += BAND_ROWS, pixels += BAND_ROWS * stride) {
        int rows = LESSER(BAND_ROWS, region.bottom - y);
        for (int i = 0; config.input.has_alpha && i < rows; i++)
            flatten(pixels + i * stride, region.right - region.left, order->options.background);
        order->sink(order->context, pixels, stride, y, rows);
    }
    return true;
}

/* Pillow reads the container more strictly than WebPDecode, so only the usual layouts are taken. */
bool read_webp_header(const uint8_t *data, size_t size, Header *header) {
    static const char order[][5] = {"VP8X", "ICCP", "ALPH", "VP8 ", "VP8L", "EXIF", "XMP "};
    enum { EXTENDED, PROFILE, ALPHA, LOSSY, LOSSLESS, EXIF, XMP, KINDS };
    if (size < 21 || memcmp(data, "RIFF", 4) || memcmp(data + 8, "WEBP", 4) ||
        little_endian(data + 4) != size - 8)
        return false;
    bool has[KINDS] = {false};
    size_t at = 12;
    for (int kind = 0; kind < KINDS && at + 8 <= size; kind++)
        if ((has[kind] = !memcmp(data + at, order[kind], 4)))
            at += 8 + ROUND_UP(little_endian(data + at + 4), 2);
    int flags = has[EXTENDED] ? data[20] : 0;
    int stated = has[PROFILE] << 5 | has[ALPHA] << 4 | has[EXIF] << 3 | has[XMP] << 2;
    WebPBitstreamFeatures features;
    if (at != size || has[LOSSY] == has[LOSSLESS] || (has[EXTENDED] && has[LOSSLESS]) ||
        flags != stated || WebPGetFeatures(data, size, &features) != VP8_STATUS_OK ||
        (size_t)features.width * features.height > MOST_WHOLE_PIXELS)
        return false;
    *header = (Header){.width = features.width,
                       .height = features.height,
                       .orientation = !has[EXIF] && !has[XMP],
                       .decode = decode_webp};
    return true;
}

#else

bool read_webp_header(const uint8_t *data, size_t size, Header *header) { return false; }

#endif
