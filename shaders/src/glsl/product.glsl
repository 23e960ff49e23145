// The outline of a matmul's workgroup, which covers GROUP_ROWS slots and GROUP_WIDTH rows of weights.
// The first UNSHARED such blocks have a workgroup each. The others would leave the last wave partly
// idle, so each has SHARES workgroups, which divide its depth.

#include "functions.glsl"
#include "input.glsl"
#include "weights.glsl"

#define IS_SHARED (SHARES > 1 && GROUP >= UNSHARED)
#define SHARE (IS_SHARED ? (GROUP - UNSHARED) % SHARES : 0)
#define BLOCK_INDEX (IS_SHARED ? UNSHARED + (GROUP - UNSHARED) / SHARES : GROUP)
#define FIRST_TILE (SHARE * TILES / SHARES)
#define END_TILE (IS_SHARED ? (SHARE + 1) * TILES / SHARES : TILES)

uint first_slot, first_band;

// Sums the products with weights in the layout of this part.
void multiply(const uint part);
// Adds the sums of a block's other workgroups, unless this one is not the last.
bool join();
// Runs this part's epilogue on the sums.
void finish(const uint part);

void main() {
    uint group = BLOCK_INDEX / ROW_GROUPS, part = part_of(group);
    first_slot = BLOCK_INDEX % ROW_GROUPS * GROUP_ROWS;
    first_band = (group - FIRST_GROUP(part)) * (GROUP_WIDTH / 8);
#ifdef EXPERTS
    await();
#endif
    if (group >= FIRST_GROUP(PARTS) || first_slot >= SLOTS) return;
    choose_matrix(part, expert_of(row_at(first_slot)));
#ifdef LEVELS
    prepare_levels();
    barrier();
#endif
#define has_layout(index) (LAYOUT(part) == index)
#define multiply_as(index) multiply(FIRST_WITH(index))
    FOR_ONE_OF(LAYOUTS, has_layout, multiply_as);
#if SHARES > 1
    if (IS_SHARED && !join()) return;
#endif
#define is_part(other) (part == other)
    FOR_ONE_OF(PARTS, is_part, finish);
}
