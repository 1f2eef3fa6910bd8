/* Which decoder takes a file, and what the decoders of images with transparency share. */
#include "kernel.h"

bool read_header(const uint8_t *data, size_t size, Header *header) {
    return read_jpeg_header(data, size, header) || read_png_header(data, size, header) ||
           read_webp_header(data, size, header);
}

/* Rounded as Pillow's alpha_composite rounds it. */
void flatten(uint8_t *rgba, int count, int background) {
    if (background == NO_BACKGROUND) return;
    uint8_t opacity = 255;
    for (int x = 0; x < count; x++) opacity &= rgba[4 * x + 3];
    for (uint8_t *pixel = rgba; opacity != 255 && count--; pixel += 4)
        for (int c = 0; c < 3; c++) {
            uint32_t under = background >> (16 - 8 * c) & 255;
            uint32_t sum = (pixel[c] * pixel[3] + under * (255 - pixel[3]) + 128) << 7;
            pixel[c] = (sum + (sum >> 8)) >> 15;
        }
}
