/* Decoding one region of a JPEG with libjpeg-turbo, a band of rows at a time.
 *
 * For a single-scan file, libjpeg is shown a header that claims the region's size, and entropy.c
 * supplies the region's blocks. Other files are read whole, as they must be, and only the region
 * is turned into pixels.
 */
#include "kernel.h"

/* The file in three pieces, of which the middle one is the image's size. */
typedef struct {
    struct jpeg_source_mgr manager;
    const uint8_t *pieces[3];
    size_t sizes[3];
    int served;
    uint8_t dimensions[4];
} Source;

static void do_nothing(j_decompress_ptr info) { (void)info; }

static boolean serve_piece(j_decompress_ptr info) {
    Source *source = (Source *)info->src;
    if (source->served == 3) info->err->error_exit((j_common_ptr)info);
    source->manager.next_input_byte = source->pieces[source->served];
    source->manager.bytes_in_buffer = source->sizes[source->served++];
    return TRUE;
}

static void skip_bytes(j_decompress_ptr info, long count) {
    if (count <= 0) return;
    while ((size_t)count > info->src->bytes_in_buffer) {
        count -= info->src->bytes_in_buffer;
        serve_piece(info);
    }
    info->src->next_input_byte += count;
    info->src->bytes_in_buffer -= count;
}

static void open_source(Source *source, const uint8_t *data, size_t size, size_t offset,
                        int width, int height) {
    *source = (Source){
        .manager = {.init_source = do_nothing,
                    .fill_input_buffer = serve_piece,
                    .skip_input_data = skip_bytes,
                    .resync_to_restart = jpeg_resync_to_restart,
                    .term_source = do_nothing},
        .pieces = {data, source->dimensions, data + offset + 4},
        .sizes = {offset, 4, size - offset - 4},
        .dimensions = {height >> 8, height & 255, width >> 8, width & 255},
    };
}

/* Widen [*from, *to) of the reduced image to whole MCUs of the full one. Subsampled colour is
 * interpolated from its neighbours, so those must be decoded too; and libjpeg does not
 * interpolate at all in an image under three samples wide, so never leave it a sliver. */
static void cover(int *from, int *to, int reduction, int mcu, int extent) {
    int margin = mcu > 8 ? mcu / 8 : 0;
    *from = GREATER(*from - margin, 0) * reduction / mcu * mcu;
    *to = LESSER(ROUND_UP((*to + margin) * reduction, mcu), extent);
    while (margin && *to - *from < 3 * margin * reduction && (*from > 0 || *to < extent)) {
        if (*from > 0)
            *from -= mcu;
        else
            *to = LESSER(*to + mcu, extent);
    }
}

static bool run_decoder(j_decompress_ptr info, Source *source, Workspace *workspace,
                        const uint8_t *data, size_t size, const Header *header,
                        const Order *order) {
    Region region = order->region, whole = region;
    int reduction = order->reduction;
    cover(&whole.left, &whole.right, reduction, header->mcu_width, header->width);
    cover(&whole.top, &whole.bottom, reduction, header->mcu_height, header->height);
    Region shown = header->single_scan ? whole : (Region){0, 0, header->width, header->height};
    open_source(source, data, size, header->size_offset, shown.right - shown.left,
                shown.bottom - shown.top);
    info->src = &source->manager;
    jpeg_read_header(info, TRUE);
    const uint8_t *scan = info->src->next_input_byte;
    info->out_color_space = JCS_EXT_RGBX;
    info->scale_num = 1;
    info->scale_denom = reduction;
    jpeg_start_decompress(info);

    JDIMENSION left = whole.left / reduction;
    int top = shown.top / reduction;
    if (header->single_scan) {
        int mcu_width = header->mcu_width, mcu_height = header->mcu_height;
        McuWindow window = {whole.left / mcu_width, whole.top / mcu_height, info->MCUs_per_row,
                            (header->width + mcu_width - 1) / mcu_width,
                            (header->height + mcu_height - 1) / mcu_height};
        if (source->served != 3 ||
            !entropy_attach(workspace->entropy, info, data, scan, data + size, window,
                            order->options))
            return false;
    } else {
        /* libjpeg smooths an unrefined progressive image across blocks, differently if cropped. */
        for (int c = 0; info->coef_bits && c < info->num_components; c++)
            for (int k = 0; k < 10; k++)
                if (info->coef_bits[c][k]) return false;
        JDIMENSION width = (whole.right + reduction - 1) / reduction - left;
        jpeg_crop_scanline(info, &left, &width);
        jpeg_skip_scanlines(info, whole.top / reduction);
    }
    if ((int)left > region.left || (int)(left + info->output_width) < region.right) return false;

    size_t stride = ROUND_UP((size_t)info->output_width * 4, 64);
    uint8_t *band = reserve(&workspace->band, stride * BAND_ROWS + order->slack + 64);
    if (!band) return false;
    /* libjpeg-turbo writes 32-byte-aligned rows around the cache, and we read them next. */
    band += 48 - (uintptr_t)band % 32;
    JSAMPROW rows[BAND_ROWS];
    for (int i = 0; i < BAND_ROWS; i++) rows[i] = band + i * stride;
    for (int y = top + info->output_scanline; y < region.bottom;) {
        int count = LESSER(BAND_ROWS, region.bottom - y);
        for (int done = 0, got; done < count; done += got)
            if (!(got = jpeg_read_scanlines(info, rows + done, count - done))) return false;
        int above = GREATER(region.top - y, 0);
        if (above < count)
            order->sink(order->context, rows[above] + 4 * (region.left - left), stride, y + above,
                        count - above);
        y += count;
    }
    if (header->single_scan) entropy_finish(workspace->entropy);
    return true;
}

bool decode_jpeg(Workspace *workspace, const uint8_t *data, size_t size, const Header *header,
                 const Order *order) {
    /* A decompressor that is reused lends one file's tables to the next, so each gets its own. */
    struct jpeg_decompress_struct info = {0};
    Source source;
    Trap trap;
    volatile bool decoded = false;
    info.err = set_trap(&trap);
    if (!setjmp(trap.escape)) {
        jpeg_create_decompress(&info);
        decoded = run_decoder(&info, &source, workspace, data, size, header, order);
    }
    jpeg_destroy_decompress(&info);
    return decoded;
}
