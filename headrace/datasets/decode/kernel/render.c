/* One image into any number of views: plan each resize, then feed them all from one decode.
 *
 * Rows pass through in bands. Each view keeps only the rows that its unfinished outputs still
 * need, so the work stays in cache whatever the photo's size.
 */
#include "kernel.h"

/* A reduced decode keeps at least this many decoded pixels per output pixel, on each axis. */
enum { OVERSAMPLING = 2 };

typedef struct {
    Workspace *workspace;
    const Resampler *resampler;
    int count;
    Region region; /* what the views read, before mirroring but after any transposition */
    size_t slack;
} Job;

Workspace *workspace_create(void) {
    Workspace *workspace = calloc(1, sizeof(Workspace));
    if (workspace && (workspace->entropy = entropy_create())) return workspace;
    free(workspace);
    return NULL;
}

void workspace_destroy(Workspace *workspace) {
    entropy_destroy(workspace->entropy);
    free(workspace->band.data);
    free(workspace->turned.data);
    free(workspace->planes.data);
    free(workspace->joined.data);
    free(workspace->whole.data);
    for (Pass *pass = workspace->passes; pass < workspace->passes + MAX_VIEWS; pass++) {
        free(pass->across.memory.data);
        free(pass->down.memory.data);
        free(pass->rows.data);
    }
    free(workspace);
}

static bool fits(Placement p, int width, int height) {
    return p.x >= 0 && p.y >= 0 && p.width > 0 && p.height > 0 && p.width <= width - p.x &&
           p.height <= height - p.y && p.resized_width > 0 && p.resized_height > 0;
}

static bool open_pass(Pass *pass, const View *view, bool upside_down) {
    Placement p = view->placement;
    int rows_lost = p.height - p.resized_height, columns_lost = p.width - p.resized_width;
    /* The passes do not commute once rounded. This is the order that Pillow 13 takes. */
    pass->down_first = rows_lost > 0 && rows_lost > 2 * (int64_t)columns_lost;
    size_t wide = 4 * (size_t)(pass->across.last - pass->across.first + pass->across.taps + STRIP);
    size_t narrow = 3 * (size_t)view->width + ROW_SLACK;
    pass->stride = pass->down_first ? wide : narrow;
    pass->capacity = 2 * (pass->down.taps + BAND_ROWS);
    pass->held_from = pass->down.first;
    pass->finished = 0;
    pass->upside_down = upside_down;
    pass->pixels = view->pixels;
    return reserve(&pass->rows, pass->stride * (pass->capacity + 2) + 2 * narrow);
}

/* `width` and `height` are those of the upright image. */
static bool plan_job(Job *job, Workspace *workspace, const View *views, int count, int width,
                     int height, int orientation, int reduction, Options options) {
    bool mirror_x = orientation == 2 || orientation == 3 || orientation == 6 || orientation == 7;
    bool mirror_y = orientation == 3 || orientation == 4 || orientation == 7 || orientation == 8;
    const Resampler *vector = options.avx512 ? &AVX512_RESAMPLER : &SIMD_RESAMPLER;
    *job = (Job){workspace, options.simd ? vector : &PORTABLE_RESAMPLER, count,
                 {width, height, 0, 0}, 0};
    for (int v = 0; v < count; v++) {
        Placement p = views[v].placement;
        Pass *pass = &workspace->passes[v];
        Mapping x = {p.x,    p.width, p.resized_width, p.left,   views[v].width,
                     p.flip, width,   mirror_x,        reduction};
        Mapping y = {p.y,   p.height, p.resized_height, p.top,    views[v].height,
                     false, height,   mirror_y,         reduction};
        if (!fits(p, width, height) || !plan_axis(&pass->across, x, views[v].filter) ||
            !plan_axis(&pass->down, y, views[v].filter) || !open_pass(pass, &views[v], mirror_y))
            return false;
        job->region.left = LESSER(job->region.left, pass->across.first);
        job->region.right = GREATER(job->region.right, pass->across.last);
        job->region.top = LESSER(job->region.top, pass->down.first);
        job->region.bottom = GREATER(job->region.bottom, pass->down.last);
        job->slack = GREATER(job->slack, 4 * (size_t)(pass->across.taps + STRIP));
    }
    return true;
}

static uint8_t *held_row(const Pass *pass, int row) {
    return (uint8_t *)pass->rows.data + (row - pass->held_from) * pass->stride;
}

/* The output row that the n-th to be finished is. */
static int nth_output(const Pass *pass, int n) {
    return pass->upside_down ? pass->down.count - 1 - n : n;
}

static bool is_ready(const Pass *pass, int n, int held_to) {
    if (n >= pass->down.count) return false;
    int y = nth_output(pass, n);
    return pass->down.first + pass->down.starts[y] + pass->down.lengths[y] <= held_to;
}

static void resize_down(const Pass *pass, const Resampler *resampler, int n, uint8_t *out,
                        size_t bytes) {
    int y = nth_output(pass, n);
    int start = pass->down.lengths[y] ? pass->down.first + pass->down.starts[y] : pass->held_from;
    resampler->down(&pass->down, y, held_row(pass, start), pass->stride, out, bytes);
}

static void finish_rows(Pass *pass, const Resampler *resampler, int held_to) {
    size_t bytes = 3 * (size_t)pass->across.count, padded = bytes + ROW_SLACK;
    uint8_t *wide = held_row(pass, pass->held_from + pass->capacity);
    uint8_t *narrow = wide + 2 * pass->stride;
    for (int n; is_ready(pass, n = pass->finished, held_to);) {
        if (!pass->down_first) {
            resize_down(pass, resampler, n, pass->pixels + nth_output(pass, n) * bytes, bytes);
            pass->finished++;
            continue;
        }
        int rows = 1 + is_ready(pass, n + 1, held_to);
        for (int i = 0; i < rows; i++)
            resize_down(pass, resampler, n + i, wide + i * pass->stride,
                        4 * (size_t)(pass->across.last - pass->across.first));
        resampler->across(&pass->across, wide, pass->stride, narrow, padded, rows);
        for (int i = 0; i < rows; i++)
            memcpy(pass->pixels + nth_output(pass, n + i) * bytes, narrow + i * padded, bytes);
        pass->finished += rows;
    }
}

static void resize_band(void *context, const uint8_t *pixels, size_t stride, int top, int rows) {
    Job *job = context;
    for (Pass *pass = job->workspace->passes; pass < job->workspace->passes + job->count; pass++) {
        int from = GREATER(top, pass->down.first), to = LESSER(top + rows, pass->down.last);
        if (from >= to) continue;
        if (to - pass->held_from > pass->capacity) {
            int kept = pass->down.taps; /* no unfinished output reaches further back */
            memmove(pass->rows.data, held_row(pass, from - kept), kept * pass->stride);
            pass->held_from = from - kept;
        }
        const uint8_t *in =
            pixels + (from - top) * stride + 4 * (pass->across.first - job->region.left);
        if (pass->down_first)
            for (int y = from; y < to; y++, in += stride)
                memcpy(held_row(pass, y), in, 4 * (size_t)(pass->across.last - pass->across.first));
        else
            job->resampler->across(&pass->across, in, stride, held_row(pass, from), pass->stride,
                                   to - from);
        finish_rows(pass, job->resampler, to);
    }
}

/* For a photo that is stored on its side: stored rows become columns. */
static void transpose(void *context, const uint8_t *pixels, size_t stride, int top, int rows) {
    Job *job = context;
    Region region = job->region;
    uint32_t *out = (uint32_t *)job->workspace->turned.data + (top - region.left);
    for (int x = 0; x < region.bottom - region.top; x++, out += region.right - region.left)
        for (int y = 0; y < rows; y++) memcpy(out + y, pixels + y * stride + 4 * x, 4);
}

static int choose_reduction(const View *views, int count) {
    int reduction = 8;
    for (int v = 0; v < count; v++) {
        Placement p = views[v].placement;
        while (reduction > 1 && (p.width / reduction / OVERSAMPLING < p.resized_width ||
                                 p.height / reduction / OVERSAMPLING < p.resized_height))
            reduction /= 2;
    }
    return reduction;
}

bool render_file(Workspace *workspace, const uint8_t *data, size_t size, const View *views,
                 int count, Options options) {
    Header header;
    if (!read_header(data, size, &header)) return false;
    int orientation = options.exif_rotation ? header.orientation : 1;
    bool may_reduce = options.reduce && header.decode == decode_jpeg;
    int reduction = may_reduce ? choose_reduction(views, count) : 1;
    bool turned = orientation >= 5;
    Job job;
    if (!orientation ||
        !plan_job(&job, workspace, views, count, turned ? header.height : header.width,
                  turned ? header.width : header.height, orientation, reduction, options))
        return false;

    Region r = job.region, stored = turned ? (Region){r.top, r.left, r.bottom, r.right} : r;
    size_t stride = 4 * (size_t)(r.right - r.left);
    if (turned && !reserve(&workspace->turned, stride * (r.bottom - r.top) + job.slack))
        return false;
    Order order = {stored, reduction, job.slack, options, turned ? transpose : resize_band, &job};
    if (!header.decode(workspace, data, size, &header, &order)) return false;
    for (int top = r.top; turned && top < r.bottom; top += BAND_ROWS)
        resize_band(&job, (uint8_t *)workspace->turned.data + (top - r.top) * stride, stride, top,
                    LESSER(BAND_ROWS, r.bottom - top));
    return true;
}

bool render_pixels(Workspace *workspace, const uint8_t *rgb, int width, int height,
                   const View *views, int count, Options options) {
    Job job;
    if (!plan_job(&job, workspace, views, count, width, height, 1, 1, options)) return false;
    Region r = job.region;
    size_t stride = 4 * (size_t)(r.right - r.left);
    uint8_t *band = reserve(&workspace->band, stride * BAND_ROWS + job.slack);
    if (!band) return false;
    for (int top = r.top; top < r.bottom; top += BAND_ROWS) {
        int rows = LESSER(BAND_ROWS, r.bottom - top);
        for (int y = 0; y < rows; y++) {
            const uint8_t *in = rgb + 3 * ((size_t)(top + y) * width + r.left);
            for (int x = 0; x < r.right - r.left; x++)
                memcpy(band + y * stride + 4 * x, in + 3 * x, 3);
        }
        resize_band(&job, band, stride, top, rows);
    }
    return true;
}
