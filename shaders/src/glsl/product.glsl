// The outline of a matmul's workgroup, which covers GROUP_ROWS slots and GROUP_WIDTH rows of weights.

#include "functions.glsl"
#include "input.glsl"
#include "weights.glsl"

uint first_slot, first_band;

// Sums the products with weights in the layout of this part.
void multiply(const uint part);
// Runs this part's epilogue on the sums.
void finish(const uint part);

void main() {
    uint group = GROUP / ROW_GROUPS, part = part_of(group);
    first_slot = GROUP % ROW_GROUPS * GROUP_ROWS;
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
#define has_layout(other) (LAYOUT(other) == other && LAYOUT(part) == other)
    FOR_PART(has_layout, multiply);
#define is_part(other) (part == other)
    FOR_PART(is_part, finish);
}
