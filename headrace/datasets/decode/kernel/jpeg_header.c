/* What must be known of a JPEG before libjpeg sees it: its size, layout and orientation. */
#define _GNU_SOURCE
#include "kernel.h"

enum { SOF0 = 0xC0, SOF1, SOF2, DHT = 0xC4, SOS = 0xDA, APP1 = 0xE1, APP2 };
enum { NOT_STATED = 0, UNCLEAR = -1 };

static uint32_t integer(const uint8_t *at, int bytes, bool big_endian) {
    uint32_t value = 0;
    for (int i = 0; i < bytes; i++) value = value << 8 | at[big_endian ? i : bytes - 1 - i];
    return value;
}

static int exif_orientation(const uint8_t *tiff, size_t size) {
    if (size < 8) return UNCLEAR;
    bool big = !memcmp(tiff, "MM\0*", 4);
    if (!big && memcmp(tiff, "II*\0", 4)) return UNCLEAR;
    size_t directory = integer(tiff + 4, 4, big);
    if (directory > size - 2) return UNCLEAR;
    size_t entries = integer(tiff + directory, 2, big);
    if (entries * 12 > size - 2 - directory) return UNCLEAR;
    for (const uint8_t *entry = tiff + directory + 2; entries--; entry += 12) {
        if (integer(entry, 2, big) != 0x112) continue;
        if (integer(entry + 2, 2, big) != 3 || integer(entry + 4, 4, big) != 1) return UNCLEAR;
        uint32_t value = integer(entry + 8, 2, big);
        return value >= 1 && value <= 8 ? (int)value : 1;
    }
    return NOT_STATED;
}

/* Pillow falls back on XMP where EXIF is silent, so we do too. */
static int xmp_orientation(const uint8_t *xmp, size_t size) {
    static const char name[] = "tiff:Orientation";
    const uint8_t *end = xmp + size, *at = memmem(xmp, size, name, sizeof name - 1);
    if (!at) return NOT_STATED;
    at += sizeof name - 1;
    if (end - at < 3) return UNCLEAR;
    int digit = at[0] == '>' ? at[1] : at[0] == '=' && at[1] == '"' ? at[2] : 0;
    return digit >= '1' && digit <= '8' ? digit - '0' : UNCLEAR;
}

static bool starts_with(const uint8_t *body, size_t size, const char *prefix, size_t length) {
    return size >= length && !memcmp(body, prefix, length);
}

/* The number of components, or 0 for a frame that is not 8-bit grey or three-colour. */
static int read_frame(const uint8_t *body, size_t size, Header *header) {
    if (size < 6 || body[0] != 8) return 0;
    int components = body[5];
    if ((components != 1 && components != 3) || size != 6 + 3 * (size_t)components) return 0;
    header->height = integer(body + 1, 2, true);
    header->width = integer(body + 3, 2, true);
    header->mcu_width = header->mcu_height = 8;
    for (int i = 0; components > 1 && i < components; i++) {
        header->mcu_width = GREATER(header->mcu_width, 8 * (body[7 + 3 * i] >> 4));
        header->mcu_height = GREATER(header->mcu_height, 8 * (body[7 + 3 * i] & 15));
    }
    return header->width && header->height ? components : 0;
}

bool read_jpeg_header(const uint8_t *data, size_t size, Header *header) {
    if (size < 4 || data[0] != 0xFF || data[1] != 0xD8) return false;
    *header = (Header){.decode = decode_jpeg};
    int components = 0, exif = NOT_STATED, xmp = NOT_STATED;
    bool progressive = false;
    for (size_t at = 2; at + 4 <= size && data[at] == 0xFF;) {
        int marker = data[at + 1];
        if (marker == 0xFF) {
            at++;
            continue;
        }
        size_t length = integer(data + at + 2, 2, true);
        if (length < 2 || length > size - at - 2) return false;
        const uint8_t *body = data + at + 4;
        at += 2 + length;
        length -= 2;
        if (marker == SOS) {
            if (!components || !length) return false;
            header->single_scan = !progressive && body[0] == components;
            int stated = exif != NOT_STATED ? exif : xmp;
            header->orientation = stated == UNCLEAR ? 0 : GREATER(stated, 1);
            return true;
        } else if (marker >= SOF0 && marker <= SOF2) {
            if (components || !(components = read_frame(body, length, header))) return false;
            header->size_offset = body + 1 - data;
            progressive = marker == SOF2;
        } else if (marker < SOS && marker != DHT) {
            return false; /* arithmetic coding, lossless frames, or no marker at all */
        } else if (marker == APP1 && starts_with(body, length, "Exif\0\0", 6)) {
            if (exif == NOT_STATED) exif = exif_orientation(body + 6, length - 6);
        } else if (marker == APP1 && starts_with(body, length, "http://ns.adobe.com/xap/", 24)) {
            xmp = xmp_orientation(body, length);
        } else if (marker == APP2 && starts_with(body, length, "MPF\0", 4)) {
            header->multi_picture = true;
        }
    }
    return false;
}

static void escape(j_common_ptr info) { longjmp(((Trap *)info->err)->escape, 1); }

static void escape_on_warning(j_common_ptr info, int level) {
    if (level < 0) escape(info);
}

struct jpeg_error_mgr *set_trap(Trap *trap) {
    jpeg_std_error(&trap->manager);
    trap->manager.error_exit = escape;
    trap->manager.emit_message = escape_on_warning;
    return &trap->manager;
}
