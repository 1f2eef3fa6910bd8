/* Lossless rewriting of a JPEG with restart markers, at which entropy.c can start decoding. */
#include "kernel.h"

typedef struct {
    struct jpeg_destination_mgr manager;
    uint8_t *data;
    size_t capacity;
} Destination;

static void do_nothing(j_compress_ptr info) { (void)info; }

static void grow(j_compress_ptr info, size_t used, size_t extra) {
    Destination *to = (Destination *)info->dest;
    uint8_t *data = realloc(to->data, used + extra);
    if (!data) info->err->error_exit((j_common_ptr)info);
    to->data = data;
    to->capacity = used + extra;
    to->manager.next_output_byte = data + used;
    to->manager.free_in_buffer = extra;
}

static boolean double_capacity(j_compress_ptr info) {
    size_t capacity = ((Destination *)info->dest)->capacity;
    grow(info, capacity, capacity);
    return TRUE;
}

static bool transcode(j_decompress_ptr in, j_compress_ptr out, Destination *to,
                      const uint8_t *data, size_t size, int interval) {
    jpeg_mem_src(in, data, size);
    jpeg_save_markers(in, JPEG_COM, 0xFFFF);
    for (int i = 0; i < 16; i++) jpeg_save_markers(in, JPEG_APP0 + i, 0xFFFF);
    jpeg_read_header(in, TRUE);
    jvirt_barray_ptr *coefficients = jpeg_read_coefficients(in);
    /* Decoders smooth an unrefined progressive image, and would not smooth its copy. */
    for (int c = 0; in->coef_bits && c < in->num_components; c++)
        for (int k = 0; k < DCTSIZE2; k++)
            if (in->coef_bits[c][k]) return false;

    out->dest = &to->manager;
    grow(out, 0, size + size / 4);
    jpeg_copy_critical_parameters(in, out);
    out->write_JFIF_header = out->write_Adobe_marker = FALSE; /* the originals are copied */
    out->optimize_coding = TRUE;
    out->restart_interval = interval;
    jpeg_write_coefficients(out, coefficients);
    for (jpeg_saved_marker_ptr marker = in->marker_list; marker; marker = marker->next)
        jpeg_write_marker(out, marker->marker, marker->data, marker->data_length);
    jpeg_finish_compress(out);

    size_t trailer = in->src->bytes_in_buffer; /* such as a motion photo's video */
    grow(out, to->capacity - to->manager.free_in_buffer, trailer);
    memcpy(to->manager.next_output_byte, in->src->next_input_byte, trailer);
    return true;
}

uint8_t *tile_jpeg(const uint8_t *data, size_t size, int tile_width, size_t *tiled_size) {
    Header header;
    if (!read_jpeg_header(data, size, &header) || header.multi_picture) return NULL;
    struct jpeg_decompress_struct in = {0};
    struct jpeg_compress_struct out = {0};
    Destination to = {.manager = {.init_destination = do_nothing,
                                  .empty_output_buffer = double_capacity,
                                  .term_destination = do_nothing}};
    Trap trap;
    volatile bool written = false;
    in.err = out.err = set_trap(&trap);
    if (!setjmp(trap.escape)) {
        jpeg_create_decompress(&in);
        jpeg_create_compress(&out);
        written = transcode(&in, &out, &to, data, size, GREATER(tile_width / header.mcu_width, 1));
    }
    jpeg_destroy_compress(&out);
    jpeg_destroy_decompress(&in);
    *tiled_size = to.capacity;
    if (written) return to.data;
    free(to.data);
    return NULL;
}
