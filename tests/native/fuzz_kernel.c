/* A libFuzzer target for the kernel. The input's last 16 bytes choose the crop, and the rest is
 * the file. Besides memory errors, it fails if the portable form, with no seek points, disagrees
 * with the vector form, which has those that the first has left in a store that is then corrupted. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <libdeflate.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernel.h"

enum { KNOBS = 16, MOST_PIXELS = 1 << 20 };

/* Without this, nearly every change to a PNG's header or palette would end at its checksum. */
static void fix_checksums(uint8_t *file, size_t size) {
    for (size_t at = 8, length; at + 12 <= size && file[0] == 0x89; at += length + 12) {
        length = file[at + 2] << 8 | file[at + 3];
        if (length > size - at - 12) return;
        uint32_t sum = libdeflate_crc32(0, file + at + 4, length + 4);
        for (int i = 0; i < 4; i++) file[at + 8 + length + i] = sum >> (24 - 8 * i);
    }
}

static int store, tail;

int LLVMFuzzerInitialize(int *count, char ***arguments) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", store = memfd_create("store", 0));
    return (tail = open(path, O_WRONLY | O_APPEND)) < 0;
}

static void empty_store(void) {
    if (ftruncate(store, 0) || ftruncate(store, STORE_INDEX_BYTES)) abort();
    use_store(store, tail);
    store_wants_room(1 << 20, 0, true);
}

/* Leave it, or change a byte of the record, or one of the slot's bucket, or cut the file short. */
static void corrupt_store(FileHash file, const uint8_t *knob) {
    off_t bucket = (file.low ^ file.high ^ file.size) % (STORE_INDEX_BYTES / 64) * 64;
    off_t at = knob[12] & 8 ? bucket + knob[13] % 8 : STORE_INDEX_BYTES + knob[13];
    if (knob[12] & 16 && (knob[12] & 32 ? ftruncate(store, at) : pwrite(store, knob, 1, at) < 0)) abort();
}

/* Points with a true checksum and any content may give wrong pixels, but nothing worse. */
static void forge_points(FileHash file, const uint8_t *input, size_t length) {
    int32_t capacity = 0;
    if (pread(store, &capacity, 4, STORE_INDEX_BYTES + sizeof file) != 4) return;
    if (capacity <= 0 || capacity > length / sizeof(SeekPoint)) return;
    SeekPoint *points = memcpy(malloc(capacity * sizeof *points), input, capacity * sizeof *points);
    for (int i = 0; i < capacity; i++) points[i].bit %= 4 * length + input[length - 1] * length / 60;
    save_points(file, points, capacity, capacity);
    free(points);
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t length) {
    if (length <= KNOBS) return 0;
    size_t size = length - KNOBS;
    const uint8_t *knob = input + size;
    uint8_t *file = memcpy(malloc(size), input, size); /* so that an overread leaves the block */
    fix_checksums(file, size);
    Header header;
    if (read_header(file, size, &header) && (size_t)header.width * header.height <= MOST_PIXELS) {
        bool turned = header.orientation >= 5;
        int width = turned ? header.height : header.width;
        int height = turned ? header.width : header.height;
        int x = knob[0] * width / 256, y = knob[1] * height / 256;
        Placement placement = {x, y, 1 + knob[2] * (width - x) / 256,
                               1 + knob[3] * (height - y) / 256, 1 + knob[4] % 90, 1 + knob[5] % 90,
                               knob[6] % 24 - 8, knob[7] % 24 - 8, knob[8] & 1};
        int across = 1 + knob[9] % 70, down = 1 + knob[10] % 70;
        float change[] = {knob[12] % 8, knob[13] / 128.0f};
        double operation[POLICY_OPERATION] = {knob[15] % 11};
        for (int i = 1; i < POLICY_OPERATION; i++) operation[i] = (int8_t)knob[i] / (i % 3 ? 16.0 : 1);
        if (knob[8] & 2) {
            uint64_t key = knob[0] << 8 | knob[1];
            int64_t index = knob[2];
            double numbers[22], scale[] = {knob[3] / 512.0, 1}, ratio[] = {(1 + knob[4]) / 256.0, 2};
            make_keys(&key, 1, size);
            swap_or_not(&index, 1, 256 + knob[5], &key, 1);
            draw_uniform(&key, 1, index, 22, numbers);
            choose_crop((int32_t[]){width, height}, numbers, 10, scale, ratio, (int32_t *)&placement);
            if (placement.x + placement.width > width || placement.y + placement.height > height) abort();
        }
        uint8_t *pixels[3];
        bool drawn[3];
        empty_store();
        for (int form = 0; form < 3; form++) {
            if (form == 1) corrupt_store(hash_file(file, size), knob);
            if (form == 2) forge_points(hash_file(file, size), input, length);
            bool simd = form && simd_name();
            Workspace *workspace = workspace_create();
            View view = {placement, across, down, knob[11] & 1, pixels[form] = malloc(3 * across * down)};
            drawn[form] = render_file(workspace, file, size, &view, 1, (Options){true, knob[11] & 2, simd, knob[14] - 1, simd && knob[11] & 4 && has_avx512()});
            if (drawn[form]) adjust_colours(workspace, view.pixels, across, down, change, 1, simd);
            if (drawn[form]) apply_policy(workspace, view.pixels, across, down, operation, 1, simd);
            workspace_destroy(workspace);
        }
        if (drawn[0] != drawn[1] || (drawn[0] && memcmp(pixels[0], pixels[1], 3 * across * down)))
            abort();
        for (int form = 0; form < 3; form++) free(pixels[form]);
        size_t tiled;
        if (knob[14] % 8 == 0) free(tile_jpeg(file, size, 32, &tiled));
    }
    forget_points();
    free(file);
    return 0;
}
