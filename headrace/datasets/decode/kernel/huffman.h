/* Reading one block of a sequential JPEG, two symbols per table look-up. */
#ifndef HEADRACE_HUFFMAN_H
#define HEADRACE_HUFFMAN_H

#include "kernel.h"

enum { AC_WINDOW = 11, DC_WINDOW = 9, END_OF_BLOCK = 64, NOT_IN_TABLE = 128 };
/* Two steps of this many bits leave a window's worth of the 56 that a refill gives. */
enum { LONGEST_STEP = 22 };

/* What the next bits mean: one symbol, or a leading symbol and then another. The window holds
 * the last symbol's code and its sign, so its value is the bits consumed plus a constant. */
typedef struct {
    uint8_t bits;      /* consumed in all */
    uint8_t shift;     /* 64 - bits */
    uint8_t advance;   /* coefficients passed in all, or NOT_IN_TABLE */
    uint8_t lead;      /* coefficients passed by the leading symbol; `advance` if there is none */
    uint8_t lead_bits; /* likewise for bits */
    int8_t lead_value; /* its coefficient, or 0 */
    uint16_t bias;
} Step;

typedef struct {
    /* The next look-up and the test for a block's end wait for these, so they stay in cache. */
    uint8_t bits[1 << AC_WINDOW], advances[1 << AC_WINDOW];
    Step steps[1 << AC_WINDOW];
    uint32_t limits[17]; /* by length: the first 16-bit prefix that needs a longer code */
    int32_t bases[17];   /* by length: a code plus this is its place in `symbols` */
    uint8_t counts[17], symbols[256];
    bool built;
} Table;

void build_table(Table *table, const JHUFF_TBL *source, bool is_dc);
/* For what is NOT_IN_TABLE. Where no code starts `bits`, it ends the block and sets `invalid`. */
Step rare_step(const Table *table, uint64_t bits, bool *invalid);

typedef struct {
    const uint8_t *next;
    uint64_t bits; /* from the top down */
    uint64_t count;
} Reader;

/* Leaves at least 56 bits. */
ALWAYS_INLINE void refill(Reader *reader) {
    uint64_t word;
    memcpy(&word, reader->next, 8);
    reader->bits |= __builtin_bswap64(word) >> reader->count;
    reader->next += (63 ^ reader->count) >> 3;
    reader->count |= 56;
}

ALWAYS_INLINE void consume(Reader *reader, uint64_t bits) {
    reader->bits <<= bits;
    reader->count -= bits;
}

ALWAYS_INLINE uint16_t last_value(const Reader *reader, const Step *step) {
    return (reader->bits >> step->shift) + step->bias;
}

/* Returns the difference from the block before. */
ALWAYS_INLINE uint16_t read_dc(Reader *reader, const Table *table, bool *invalid) {
    Step rare;
    const Step *step = &table->steps[reader->bits >> (64 - DC_WINDOW)];
    refill(reader); /* after the look-up, which then need not wait for it */
    bool is_rare = step->advance == NOT_IN_TABLE;
    if (UNLIKELY(is_rare)) rare = rare_step(table, reader->bits, invalid), step = &rare;
    uint16_t difference = last_value(reader, step);
    consume(reader, step->bits);
    if (UNLIKELY(is_rare)) refill(reader);
    return difference;
}

/* Takes `step` unless it reaches the block's end. `at` runs along the zigzag order. */
ALWAYS_INLINE bool take(Reader *reader, const Step *step, uint64_t bits, uint64_t advance,
                        JCOEF *block, const uint8_t **at, const uint8_t *last, bool keep) {
    const uint8_t *next = *at + advance;
    if (UNLIKELY(next >= last)) return false;
    if (keep) {
        JCOEF value = last_value(reader, step);
        block[(*at)[step->lead]] = step->lead_value;
        block[*next] = value;
    }
    consume(reader, bits);
    *at = next;
    return true;
}

/* Read the AC coefficients into a zeroed `block`, or pass over them if `keep` is false. `zigzag`
 * has each one's place, and then the last one's NOT_IN_TABLE times more. */
ALWAYS_INLINE void read_ac(Reader *reader, const Table *table, JCOEF *block, const uint8_t *zigzag,
                           bool keep, bool *invalid) {
    const uint8_t *at = zigzag, *last = zigzag + 63;
    const Step *step;
    Step rare;
#define TAKE_AT(i) take(reader, step, table->bits[i], table->advances[i], block, &at, last, keep)
    for (size_t prefix;;) {
        do {
            step = &table->steps[prefix = reader->bits >> (64 - AC_WINDOW)];
            if (!TAKE_AT(prefix)) break;
            step = &table->steps[prefix = reader->bits >> (64 - AC_WINDOW)];
            refill(reader);
        } while (TAKE_AT(prefix));
        if (!UNLIKELY(step->advance == NOT_IN_TABLE)) break;
        refill(reader);
        rare = rare_step(table, reader->bits, invalid), step = &rare;
        if (!take(reader, step, step->bits, step->advance, block, &at, last, keep)) break;
        refill(reader);
    }
    /* If the leading symbol fills the block, the bits after it belong to the next one. */
    uint64_t spare = (step->bits - step->lead_bits) & -(uint64_t)(at + step->lead >= last);
    if (keep) {
        JCOEF value = last_value(reader, step), lead_value = step->lead_value;
        block[at[step->lead]] = lead_value;
        block[*last] = value ^ ((value ^ lead_value) & -(spare != 0));
    }
    consume(reader, step->bits - spare);
}

#endif
