/* Prints the processor's vector form, and a digest of what each form makes of 300 random resizes,
 * colour changes and crops. Built for two processors, it shows whether they give the same bytes. */
#include "kernel.h"

static uint32_t state;

static int below(int limit) {
    state = state * 1664525u + 1013904223u;
    return (state >> 8) % limit;
}

static uint64_t digest(bool simd) {
    static uint8_t in[3 * 200 * 200], out[3 * 80 * 80];
    Workspace *workspace = workspace_create();
    uint64_t hash = state = 1;
    for (size_t i = 0; i < sizeof in; i++) in[i] = below(3) ? below(256) : 255 * below(2);
    for (int trial = 0; trial < 300; trial++) {
        int limits[] = {50, 50, 150, 150, 90, 90, 9, 9, 2, 80, 80, 2, 8, 100}, n[14];
        for (int i = 0; i < 14; i++) n[i] = below(limits[i]);
        Placement placement = {n[0], n[1], 1 + n[2], 1 + n[3], 1 + n[4], 1 + n[5], n[6] - 3, n[7] - 3, n[8]};
        View view = {placement, 1 + n[9], 1 + n[10], n[11], out};
        float change[] = {n[12], n[12] == HUE ? n[13] / 100.0f - 0.5f : n[13] / 50.0f};
        double operation[POLICY_OPERATION] = {below(11), n[13] / 50.0, n[0] / 40.0, n[1], n[2] / 99.0, 0.9, -n[6]};
        if (!render_pixels(workspace, in, 200, 200, &view, 1, (Options){false, false, simd}) ||
            !adjust_colours(workspace, out, view.width, view.height, change, 1, simd) ||
            !apply_policy(workspace, out, view.width, view.height, operation, 1, simd))
            abort();
        uint64_t key = trial;
        int64_t index = n[0];
        int32_t size[] = {1 + n[2], 1 + n[3]}, crop[4];
        double numbers[22];
        make_keys(&key, 1, state);
        swap_or_not(&index, 1, 50, &key, 1);
        draw_uniform(&key, 1, index, 22, numbers);
        choose_crop(size, numbers, 10, (double[]){0.08, 1}, (double[]){0.75, 4 / 3.0}, crop);
        for (int i = 0; i < 4; i++) hash = (hash ^ crop[i]) * 1099511628211u;
        for (int i = 0; i < 3 * view.width * view.height; i++) hash = (hash ^ out[i]) * 1099511628211u;
    }
    workspace_destroy(workspace);
    return hash;
}

int main(void) {
    printf("%s %llx %llx\n", simd_name() ? simd_name() : "none", (unsigned long long)digest(false),
           (unsigned long long)digest(simd_name()));
}
