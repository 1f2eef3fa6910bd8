/* Huffman decoding of one window of a sequential JPEG.
 *
 * Entropy decoding is most of a JPEG's cost, and libjpeg spends it on every block before and
 * beside a crop. This decoder takes the place of libjpeg's. It steps over unwanted blocks without
 * forming their coefficients, and jumps straight to a restart marker, or to a seek point that an
 * earlier decode has left. libjpeg still does the upsampling, and the inverse DCT and colour
 * conversion wherever idct.h and ycc.c do not.
 */
#include "huffman.h"

/* The starts of libjpeg's private `jpeg_entropy_decoder`, `jpeg_d_coef_controller` and
 * `jpeg_color_deconverter`, unchanged since libjpeg 6b. datasets/decode/native.py checks them
 * against Pillow before it trusts them. */
typedef struct {
    void (*start_pass)(j_decompress_ptr);
    boolean (*decode_mcu)(j_decompress_ptr, JBLOCKROW *);
} EntropyMethods;

typedef struct {
    void (*before[3])(j_decompress_ptr);
    int (*decompress_data)(j_decompress_ptr, JSAMPIMAGE);
} CoefficientMethods;

typedef struct {
    void (*start_pass)(j_decompress_ptr);
    ColourConversion *color_convert;
} ColourMethods;

enum { LEAST_SOUGHT = 4096, MOST_SOUGHT = 1 << 28, BYTES_PER_POINT = 512 };

/* Each row of MCUs has `per_row` seek points, `spacing` MCUs apart, from its left end on. */
typedef struct {
    Scratch memory;
    SeekPoint *points;
    FileHash file;
    int per_row, spacing, capacity, recalled, known;
    int frontier; /* the MCU of the first unknown point, or -1 */
} Seeking;

struct Entropy {
    Table dc_tables[NUM_HUFF_TBLS], ac_tables[NUM_HUFF_TBLS];
    const Table *dc[D_MAX_BLOCKS_IN_MCU], *ac[D_MAX_BLOCKS_IN_MCU];
    int component[D_MAX_BLOCKS_IN_MCU], blocks;

    Scan scan;
    const uint8_t *segment_end;
    int interval;

    Seeking seeking;

    Reader reader;
    unsigned predictions[MAX_COMPS_IN_SCAN];
    int position, boundary; /* the next MCU in the stream; the first MCU of the next segment */
    McuWindow window;
    int wanted, column;
    bool invalid, avx512;

    _Alignas(64) JCOEF runs[D_MAX_BLOCKS_IN_MCU][RUN * DCTSIZE2];
    JCOEF *places[RUN][D_MAX_BLOCKS_IN_MCU];
};

#define IN_ZIGZAG_ORDER(AT)                                                                  \
    {AT(0),  AT(1),  AT(8),  AT(16), AT(9),  AT(2),  AT(3),  AT(10), AT(17), AT(24), AT(32), \
     AT(25), AT(18), AT(11), AT(4),  AT(5),  AT(12), AT(19), AT(26), AT(33), AT(40), AT(48), \
     AT(41), AT(34), AT(27), AT(20), AT(13), AT(6),  AT(7),  AT(14), AT(21), AT(28), AT(35), \
     AT(42), AT(49), AT(56), AT(57), AT(50), AT(43), AT(36), AT(29), AT(22), AT(15), AT(23), \
     AT(30), AT(37), AT(44), AT(51), AT(58), AT(59), AT(52), AT(45), AT(38), AT(31), AT(39), \
     AT(46), AT(53), AT(60), AT(61), AT(54), AT(47), AT(55), AT(62),                         \
     [63 ... 63 + NOT_IN_TABLE] = AT(63)}
#define ALONE(place) place
#define IN_A_RUN(place) place / 8 * 8 * RUN + place % 8
static const uint8_t ZIGZAG[] = IN_ZIGZAG_ORDER(ALONE);

Entropy *entropy_create(void) {
    Entropy *entropy = aligned_alloc(_Alignof(Entropy), sizeof(Entropy));
    return entropy ? memset(entropy, 0, sizeof(Entropy)) : NULL;
}

void entropy_destroy(Entropy *entropy) {
    if (!entropy) return;
    free(entropy->scan.stream_memory.data);
    free(entropy->scan.segment_memory.data);
    free(entropy->seeking.memory.data);
    free(entropy);
}

/* Read one MCU into zeroed `blocks`, or pass over it if `keep` is false. */
ALWAYS_INLINE void read_mcu(Entropy *entropy, Reader *reader, JCOEF *const *blocks,
                            const uint8_t *zigzag, bool keep) {
    for (int b = 0; b < entropy->blocks; b++) {
        JCOEF *block = keep ? blocks[b] : NULL;
        unsigned *dc = &entropy->predictions[entropy->component[b]];
        *dc += read_dc(reader, entropy->dc[b], &entropy->invalid);
        if (keep) block[0] = (JCOEF)*dc;
        read_ac(reader, entropy->ac[b], block, zigzag, keep, &entropy->invalid);
    }
}

/* ---- Finding the window ---- */

ALWAYS_INLINE void enter_segment(Entropy *entropy, Reader *reader, int segment) {
    *reader = (Reader){entropy->scan.stream + entropy->scan.segments[segment], 0, 0};
    refill(reader);
    entropy->segment_end = entropy->scan.stream + entropy->scan.segments[segment + 1];
    entropy->position = segment * entropy->interval;
    entropy->boundary = entropy->position + entropy->interval;
    memset(entropy->predictions, 0, sizeof entropy->predictions);
}

static int mcu_of_point(const Entropy *entropy, int point) {
    const Seeking *s = &entropy->seeking;
    if (point >= s->capacity) return -1;
    return point / s->per_row * entropy->window.across + point % s->per_row * s->spacing;
}

static void add_point(Entropy *entropy, uint32_t bit) {
    Seeking *s = &entropy->seeking;
    const unsigned *dc = entropy->predictions;
    s->points[s->known++] = (SeekPoint){bit, {dc[0], dc[1], dc[2]}};
    s->frontier = mcu_of_point(entropy, s->known);
}

/* Go to the last known point that is not past the wanted MCU, if that is a step forward. */
ALWAYS_INLINE void seek(Entropy *entropy, Reader *reader) {
    const Seeking *s = &entropy->seeking;
    int in_row = LESSER(entropy->window.left / s->spacing, s->per_row - 1);
    int row = entropy->wanted / entropy->window.across;
    int index = LESSER(row * s->per_row + in_row, s->known - 1);
    int mcu = mcu_of_point(entropy, index);
    if (mcu <= entropy->position) return;
    SeekPoint point = s->points[index];
    *reader = (Reader){entropy->scan.stream + point.bit / 8, 0, 0};
    refill(reader);
    consume(reader, point.bit % 8);
    for (int c = 0; c < 3; c++) entropy->predictions[c] = point.predictions[c];
    entropy->position = mcu;
}

ALWAYS_INLINE void finish_mcu(j_decompress_ptr info, Entropy *entropy, const Reader *reader) {
    if (UNLIKELY(reader->next - (reader->count >> 3) > entropy->segment_end || entropy->invalid))
        info->err->error_exit((j_common_ptr)info);
    if (UNLIKELY(++entropy->position == entropy->seeking.frontier))
        add_point(entropy, 8 * (reader->next - entropy->scan.stream) - reader->count);
}

ALWAYS_INLINE void supply_mcu(j_decompress_ptr info, JCOEF *const *blocks, const uint8_t *zigzag) {
    Entropy *entropy = info->client_data;
    Reader reader = entropy->reader;
    if (entropy->wanted >= entropy->boundary)
        enter_segment(entropy, &reader, entropy->wanted / entropy->interval);
    if (!entropy->column && entropy->seeking.capacity) seek(entropy, &reader);
    while (entropy->position < entropy->wanted) {
        read_mcu(entropy, &reader, NULL, zigzag, false);
        finish_mcu(info, entropy, &reader);
    }
    read_mcu(entropy, &reader, blocks, zigzag, true);
    finish_mcu(info, entropy, &reader);
    entropy->reader = reader;
    entropy->wanted++;
    if (++entropy->column == entropy->window.width) {
        entropy->column = 0;
        entropy->wanted += entropy->window.across - entropy->window.width;
    }
}

/* ---- What libjpeg calls ---- */

ALWAYS_INLINE boolean supply_blocks(j_decompress_ptr info, JBLOCKROW *rows) {
    JCOEF *blocks[D_MAX_BLOCKS_IN_MCU];
    for (int b = 0; b < info->blocks_in_MCU; b++) blocks[b] = *rows[b];
    supply_mcu(info, blocks, ZIGZAG);
    return TRUE;
}

static boolean supply_portable(j_decompress_ptr info, JBLOCKROW *rows) {
    return supply_blocks(info, rows);
}

#ifdef WITH_AVX2
WITH_AVX2 static boolean supply_fast(j_decompress_ptr info, JBLOCKROW *rows) {
    return supply_blocks(info, rows);
}

WITH_AVX2 static __attribute__((noinline)) void supply_run(j_decompress_ptr info, int count) {
    static const uint8_t zigzag[] = IN_ZIGZAG_ORDER(IN_A_RUN);
    Entropy *entropy = info->client_data;
    for (int i = 0; i < count; i++) supply_mcu(info, entropy->places[i], zigzag);
}

/* Give each block of RUN MCUs its place among its neighbours in the image. */
static void lay_out_runs(j_decompress_ptr info, Entropy *entropy) {
    for (int c = 0, b = 0; c < info->comps_in_scan; c++) {
        int across = info->cur_comp_info[c]->MCU_width;
        for (int y = 0; y < info->cur_comp_info[c]->MCU_height; y++, b += across)
            for (int x = 0; x < RUN * across; x++) {
                JCOEF *run = entropy->runs[b + x / RUN];
                entropy->places[x / across][b + x % across] = run + x % RUN * 8;
            }
    }
}

/* One row of MCUs as samples, RUN MCUs at a time. Blocks that only pad the last are dropped. */
WITH_AVX2 static int supply_row(j_decompress_ptr info, JSAMPIMAGE planes) {
    Entropy *entropy = info->client_data;
    InverseDct *inverse_dct = entropy->avx512 ? inverse_dct_avx512 : inverse_dct_avx2;
    for (int mcu = 0, mcus = info->MCUs_per_row; mcu < mcus; mcu += RUN) {
        supply_run(info, LESSER(mcus - mcu, RUN));
        for (int c = 0, b = 0; c < info->comps_in_scan; c++) {
            const jpeg_component_info *component = info->cur_comp_info[c];
            int across = component->MCU_width, width = component->width_in_blocks;
            for (int y = 0; y < component->MCU_height; y++)
                for (int left = mcu * across; left < (mcu + RUN) * across; left += RUN, b++) {
                    if (left < width)
                        inverse_dct(entropy->runs[b], component->quant_table->quantval,
                                    planes[component->component_index] + 8 * y, 8 * left,
                                    LESSER(width - left, RUN));
                    if (across > 1 && left + RUN > width)
                        memset(entropy->runs[b], 0, sizeof entropy->runs[b]);
                }
        }
    }
    info->output_iMCU_row++;
    bool is_last = ++info->input_iMCU_row == info->total_iMCU_rows;
    return is_last ? JPEG_SCAN_COMPLETED : JPEG_ROW_COMPLETED;
}
#endif

static void take_over(j_decompress_ptr info, Entropy *entropy, bool simd) {
    EntropyMethods *methods = (EntropyMethods *)info->entropy;
    info->client_data = entropy;
    methods->decode_mcu = supply_portable;
#ifdef WITH_AVX2
    if (!simd) return;
    methods->decode_mcu = supply_fast;
    memset(entropy->runs, 0, sizeof entropy->runs); /* a declined file leaves them half read */
    lay_out_runs(info, entropy);
    if (info->jpeg_color_space == JCS_YCbCr && info->output_width >= 16)
        ((ColourMethods *)info->cconvert)->color_convert =
            entropy->avx512 ? convert_ycc_avx512 : convert_ycc_avx2;
    /* A grey image that claims to be subsampled comes in several rows of MCUs at a time. */
    if (info->scale_denom == 1 && (info->comps_in_scan > 1 || info->max_v_samp_factor == 1))
        ((CoefficientMethods *)info->coef)->decompress_data = supply_row;
#endif
}

/* A crop seldom starts in the last third of a row, so the points are spread over the rest. */
static void recall(Entropy *entropy, const uint8_t *file, const uint8_t *end) {
    Seeking *s = &entropy->seeking;
    size_t size = entropy->scan.segments[1];
    int across = entropy->window.across, down = entropy->window.down, reach = across - across / 3;
    if (size < LEAST_SOUGHT || size > MOST_SOUGHT) return;
    s->per_row = LESSER(GREATER((int)size / down / BYTES_PER_POINT, 1), reach);
    s->spacing = reach / s->per_row;
    if (!(s->points = reserve(&s->memory, s->per_row * down * sizeof(SeekPoint)))) return;
    s->capacity = s->per_row * down;
    s->file = hash_file(file, end - file);
    s->known = s->recalled = recall_points(s->file, s->points, s->capacity);
    /* Not even a forged store may lead us out of the stream. */
    uint32_t furthest = 0;
    for (int i = 0; i < s->known; i++) furthest = GREATER(furthest, s->points[i].bit);
    if (!s->known || furthest > 8 * size) {
        s->points[0] = (SeekPoint){0};
        s->known = 1;
    }
    s->frontier = mcu_of_point(entropy, s->known);
}

void entropy_finish(Entropy *entropy) {
    const Seeking *s = &entropy->seeking;
    if (s->known > s->recalled) remember_points(s->file, s->points, s->known, s->capacity);
}

bool entropy_attach(Entropy *entropy, j_decompress_ptr info, const uint8_t *file,
                    const uint8_t *scan, const uint8_t *end, McuWindow window, Options options) {
    int total = window.across * window.down;
    entropy->interval = info->restart_interval ? (int)info->restart_interval : total;
    int segments = (total + entropy->interval - 1) / entropy->interval;
    if (!split_scan(&entropy->scan, scan, end, segments, options)) return false;
    entropy->blocks = info->blocks_in_MCU;
    for (int b = 0; b < entropy->blocks; b++) {
        entropy->component[b] = info->MCU_membership[b];
        const jpeg_component_info *component = info->cur_comp_info[entropy->component[b]];
        int dc = component->dc_tbl_no, ac = component->ac_tbl_no;
        build_table(&entropy->dc_tables[dc], info->dc_huff_tbl_ptrs[dc], true);
        build_table(&entropy->ac_tables[ac], info->ac_huff_tbl_ptrs[ac], false);
        entropy->dc[b] = &entropy->dc_tables[dc];
        entropy->ac[b] = &entropy->ac_tables[ac];
    }
    entropy->window = window;
    entropy->wanted = window.top * window.across + window.left;
    entropy->column = entropy->position = entropy->boundary = 0;
    entropy->invalid = false;
    entropy->seeking = (Seeking){.memory = entropy->seeking.memory, .frontier = -1};
    if (entropy->interval >= total) recall(entropy, file, end);
    entropy->avx512 = options.avx512;
    take_over(info, entropy, options.simd);
    return true;
}
