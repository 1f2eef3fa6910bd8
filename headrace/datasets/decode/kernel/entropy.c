/* Huffman decoding of one window of a sequential JPEG.
 *
 * Entropy decoding is most of a JPEG's cost, and libjpeg spends it on every block before and
 * beside a crop. This decoder takes the place of libjpeg's. It reads two symbols per table
 * look-up, steps over unwanted blocks without forming their coefficients, and jumps straight to
 * a restart marker, or to a seek point that an earlier decode has left. libjpeg still does the
 * inverse DCT, upsampling and colour conversion, so the pixels are exactly its own.
 */
#include "kernel.h"

/* The start of libjpeg's private `struct jpeg_entropy_decoder`, unchanged since libjpeg 6b.
 * datasets/decode/native.py checks a decode against Pillow before it trusts the kernel. */
typedef struct {
    void (*start_pass)(j_decompress_ptr);
    boolean (*decode_mcu)(j_decompress_ptr, JBLOCKROW *);
} EntropyMethods;

enum { AC_WINDOW = 11, DC_WINDOW = 8, END_OF_BLOCK = 64 };
/* Overruns are noticed between MCUs. One MCU is at most 10 blocks of 64 symbols of 31 bits. */
enum { OVERRUN = 4096 };
enum { LEAST_SOUGHT = 4096, MOST_SOUGHT = 1 << 28, BYTES_PER_POINT = 512 };

/* What the next bits mean: one symbol, or a leading symbol and then another. */
typedef struct {
    uint8_t bits;       /* consumed in all; 0 where the code is longer than the window */
    uint8_t advance;    /* coefficients passed in all */
    uint8_t lead;       /* coefficients passed by the leading symbol; `advance` if there is none */
    uint8_t lead_bits;  /* likewise for bits */
    int16_t lead_value; /* its coefficient, or 0 */
    uint16_t mask;      /* the last symbol's value is the low bits of those consumed */
} Step;

typedef struct {
    Step steps[1 << AC_WINDOW];
    uint32_t limits[17]; /* by length: the first 16-bit prefix that needs a longer code */
    int32_t bases[17];   /* by length: a code plus this is its place in `symbols` */
    uint8_t counts[17], symbols[256];
    bool is_dc, built;
} Table;

typedef struct {
    const uint8_t *next;
    uint64_t bits; /* from the top down */
    uint64_t count;
} Reader;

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

    Scratch stream_memory, segment_memory;
    const uint8_t *stream; /* the scan without stuffing or markers */
    size_t *segments;      /* where each restart segment starts in it, and the last ends */
    const uint8_t *segment_end;
    int interval;

    Seeking seeking;

    Reader reader;
    unsigned predictions[MAX_COMPS_IN_SCAN];
    int position, boundary; /* the next MCU in the stream; the first MCU of the next segment */
    McuWindow window;
    int wanted, column;
    bool invalid;
};

static const uint8_t ZIGZAG[64 + END_OF_BLOCK] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62,
    [63 ... 63 + END_OF_BLOCK] = 63,
};

Entropy *entropy_create(void) { return calloc(1, sizeof(Entropy)); }

void entropy_destroy(Entropy *entropy) {
    if (!entropy) return;
    free(entropy->stream_memory.data);
    free(entropy->segment_memory.data);
    free(entropy->seeking.memory.data);
    free(entropy);
}

/* ---- Tables ---- */

ALWAYS_INLINE int signed_value(unsigned raw, unsigned mask) {
    raw &= mask;
    return (int)raw - (int)(raw > mask >> 1 ? 0 : mask);
}

ALWAYS_INLINE Step single_step(int symbol, int length) {
    int run = symbol >> 4, size = symbol & 15;
    int advance = size || run == 15 ? run + 1 : END_OF_BLOCK;
    return (Step){length + size, advance, advance, length + size, 0, (1u << size) - 1};
}

static void pair_steps(Table *table, const Step *singles, const uint8_t *lengths) {
    for (unsigned prefix = 0; prefix < 1u << AC_WINDOW; prefix++) {
        Step first = singles[prefix];
        int spare = AC_WINDOW - first.bits;
        if (first.bits && spare > 0 && first.advance != END_OF_BLOCK) {
            unsigned rest = prefix << first.bits & ((1u << AC_WINDOW) - 1);
            Step second = singles[rest];
            if (second.bits && lengths[rest] <= spare) {
                first.lead_value = signed_value(prefix >> spare, first.mask);
                first.bits += second.bits;
                first.advance += second.advance;
                first.mask = second.mask;
            }
        }
        table->steps[prefix] = first;
    }
}

/* libjpeg has already refused tables whose codes do not fit their lengths. */
static void build_table(Table *table, const JHUFF_TBL *source, bool is_dc) {
    if (table->built && !memcmp(table->counts, source->bits, 17) &&
        !memcmp(table->symbols, source->huffval, 256))
        return;
    memcpy(table->counts, source->bits, 17);
    memcpy(table->symbols, source->huffval, 256);
    table->is_dc = is_dc;
    table->built = true;

    Step ac_singles[1 << AC_WINDOW], *singles = is_dc ? table->steps : ac_singles;
    uint8_t lengths[1 << AC_WINDOW];
    int window = is_dc ? DC_WINDOW : AC_WINDOW, code = 0, symbol = 0, filled = 0;
    for (int length = 1; length <= 16; length++, code <<= 1) {
        table->bases[length] = symbol - code;
        for (int i = 0; i < table->counts[length]; i++, code++, symbol++) {
            if (length > window) continue;
            Step step = single_step(table->symbols[symbol], length);
            for (int end = (code + 1) << (window - length); filled < end; filled++) {
                singles[filled] = step;
                lengths[filled] = length;
            }
        }
        table->limits[length] = (uint32_t)code << (16 - length);
    }
    memset(singles + filled, 0, ((1 << window) - filled) * sizeof(Step));
    if (!is_dc) pair_steps(table, singles, lengths);
}

static __attribute__((noinline)) Step long_step(Entropy *entropy, const Table *table,
                                                uint64_t bits) {
    uint32_t prefix = bits >> 48;
    for (int length = (table->is_dc ? DC_WINDOW : AC_WINDOW) + 1; length <= 16; length++)
        if (prefix < table->limits[length])
            return single_step(table->symbols[table->bases[length] + (prefix >> (16 - length))],
                               length);
    entropy->invalid = true;
    return single_step(0, 1);
}

/* ---- Bits ---- */

/* Leaves at least 56 bits. A step takes at most 31, so the next look-up need not wait for this. */
ALWAYS_INLINE void refill(Reader *reader) {
    uint64_t word;
    memcpy(&word, reader->next, 8);
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    reader->bits |= word >> reader->count;
    reader->next += (63 - reader->count) >> 3;
    reader->count |= 56;
}

ALWAYS_INLINE void consume(Reader *reader, unsigned bits) {
    reader->bits <<= bits;
    reader->count -= bits;
}

ALWAYS_INLINE const Step *next_step(Entropy *entropy, Reader *reader, const Table *table,
                                    int window, Step *spare) {
    const Step *step = &table->steps[reader->bits >> (64 - window)];
    refill(reader);
    if (UNLIKELY(!step->bits)) {
        *spare = long_step(entropy, table, reader->bits);
        return spare;
    }
    return step;
}

ALWAYS_INLINE int last_value(const Reader *reader, const Step *step) {
    return signed_value(reader->bits >> (64 - step->bits), step->mask);
}

/* Read one MCU into zeroed `blocks`, or pass over it if `keep` is false. */
ALWAYS_INLINE void read_mcu(Entropy *entropy, Reader *reader, JBLOCKROW *blocks, bool keep) {
    Step spare;
    for (int b = 0; b < entropy->blocks; b++) {
        JCOEF *block = keep ? *blocks[b] : NULL;
        const Step *step = next_step(entropy, reader, entropy->dc[b], DC_WINDOW, &spare);
        unsigned dc = entropy->predictions[entropy->component[b]] += last_value(reader, step);
        consume(reader, step->bits);
        if (keep) block[0] = (JCOEF)dc;

        const Table *table = entropy->ac[b];
        size_t done = 0;
        for (;;) {
            step = next_step(entropy, reader, table, AC_WINDOW, &spare);
            if (keep) block[ZIGZAG[done + step->lead]] = step->lead_value;
            if (done + step->advance >= 63) break;
            done += step->advance;
            if (keep) block[ZIGZAG[done]] = last_value(reader, step);
            consume(reader, step->bits);
        }
        /* If the leading symbol fills the block, the bits after it belong to the next one. */
        unsigned bits = done + step->lead >= 63 ? step->lead_bits : step->bits;
        if (keep) block[63] = bits == step->bits ? last_value(reader, step) : step->lead_value;
        consume(reader, bits);
    }
}

/* ---- Finding the window ---- */

ALWAYS_INLINE void enter_segment(Entropy *entropy, Reader *reader, int segment) {
    *reader = (Reader){entropy->stream + entropy->segments[segment], 0, 0};
    refill(reader);
    entropy->segment_end = entropy->stream + entropy->segments[segment + 1];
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
    int index = LESSER(entropy->wanted / entropy->window.across * s->per_row + in_row, s->known - 1);
    int mcu = mcu_of_point(entropy, index);
    if (mcu <= entropy->position) return;
    SeekPoint point = s->points[index];
    *reader = (Reader){entropy->stream + point.bit / 8, 0, 0};
    refill(reader);
    consume(reader, point.bit % 8);
    for (int c = 0; c < 3; c++) entropy->predictions[c] = point.predictions[c];
    entropy->position = mcu;
}

ALWAYS_INLINE void finish_mcu(j_decompress_ptr info, Entropy *entropy, const Reader *reader) {
    if (UNLIKELY(reader->next - (reader->count >> 3) > entropy->segment_end || entropy->invalid))
        info->err->error_exit((j_common_ptr)info);
    if (UNLIKELY(++entropy->position == entropy->seeking.frontier))
        add_point(entropy, 8 * (reader->next - entropy->stream) - reader->count);
}

ALWAYS_INLINE boolean supply_mcu(j_decompress_ptr info, JBLOCKROW *blocks) {
    Entropy *entropy = info->client_data;
    Reader reader = entropy->reader;
    if (entropy->wanted >= entropy->boundary)
        enter_segment(entropy, &reader, entropy->wanted / entropy->interval);
    if (!entropy->column && entropy->seeking.capacity) seek(entropy, &reader);
    while (entropy->position < entropy->wanted) {
        read_mcu(entropy, &reader, NULL, false);
        finish_mcu(info, entropy, &reader);
    }
    read_mcu(entropy, &reader, blocks, true);
    finish_mcu(info, entropy, &reader);
    entropy->reader = reader;
    entropy->wanted++;
    if (++entropy->column == entropy->window.width) {
        entropy->column = 0;
        entropy->wanted += entropy->window.across - entropy->window.width;
    }
    return TRUE;
}

static boolean supply_portable(j_decompress_ptr info, JBLOCKROW *blocks) {
    return supply_mcu(info, blocks);
}

#ifdef WITH_AVX2
WITH_AVX2 static boolean supply_fast(j_decompress_ptr info, JBLOCKROW *blocks) {
    return supply_mcu(info, blocks);
}
#else
#define supply_fast supply_portable
#endif

/* Copy the scan without its stuffing and markers, so that reading bits needs no branch. This
 * always runs to the end, so a file that is cut short is refused whichever crop is asked for. */
static bool split_scan(Entropy *entropy, const uint8_t *at, const uint8_t *end, int expected) {
    if (expected > end - at) return false;
    uint8_t *stream = reserve(&entropy->stream_memory, end - at + OVERRUN), *out = stream;
    size_t *segments = reserve(&entropy->segment_memory, (expected + 1) * sizeof(size_t));
    if (!stream || !segments) return false;
    entropy->stream = stream;
    entropy->segments = segments;
    segments[0] = 0;
    for (int found = 0;;) {
        const uint8_t *mark = memchr(at, 0xFF, end - at);
        if (!mark || mark + 1 == end) return false;
        memcpy(out, at, mark + 1 - at);
        out += mark - at;
        at = mark + 2;
        if (mark[1] == 0) {
            out++;
        } else if (mark[1] == 0xFF) {
            at--;
        } else {
            segments[++found] = out - stream;
            if (found == expected) {
                memset(out, 0, OVERRUN);
                return mark[1] == JPEG_EOI;
            }
            if (mark[1] != JPEG_RST0 + (found - 1) % 8) return false;
        }
    }
}

/* A crop seldom starts in the last third of a row, so the points are spread over the rest. */
static void recall(Entropy *entropy, const uint8_t *file, const uint8_t *end) {
    Seeking *s = &entropy->seeking;
    size_t size = entropy->segments[1];
    int across = entropy->window.across, down = entropy->window.down, reach = across - across / 3;
    if (size < LEAST_SOUGHT || size > MOST_SOUGHT) return;
    s->per_row = LESSER(GREATER((int)size / down / BYTES_PER_POINT, 1), reach);
    s->spacing = reach / s->per_row;
    if (!(s->points = reserve(&s->memory, s->per_row * down * sizeof(SeekPoint)))) return;
    s->capacity = s->per_row * down;
    s->file = hash_file(file, end - file);
    s->known = s->recalled = recall_points(s->file, s->points, s->capacity);
    /* Points rise, so even two files with one hash could not lead us out of the stream. */
    if (!s->known || s->points[s->known - 1].bit > 8 * size) {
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
                    const uint8_t *scan, const uint8_t *end, McuWindow window, bool simd) {
    int total = window.across * window.down;
    entropy->interval = info->restart_interval ? (int)info->restart_interval : total;
    if (!split_scan(entropy, scan, end, (total + entropy->interval - 1) / entropy->interval))
        return false;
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
    info->client_data = entropy;
    ((EntropyMethods *)info->entropy)->decode_mcu = simd ? supply_fast : supply_portable;
    return true;
}
