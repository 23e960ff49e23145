// Sorts a matmul's rows by expert, in one workgroup, so that each tile of GROUP_ROWS slots has one
// matrix. It writes the number of slots, then each slot's row. The order within an expert varies
// between runs, but no row's result depends on it.

#include "common.glsl"
#include "functions.glsl"
#include "input.glsl"

void main() {
    OutWords routes = OutWords(advance(workspace, ROUTES_AT));
    for (uint expert = THREAD; expert < EXPERTS; expert += THREADS) counts[expert] = 0;
    barrier();
    for (uint row = THREAD; row < ROWS; row += THREADS) atomicAdd(counts[expert_of(row)], 1);
    barrier();
    for (uint expert = THREAD; expert < EXPERTS; expert += THREADS) {
        uint first = 0;
        for (uint before = 0; before < expert; before++) first += ceiling(counts[before], GROUP_ROWS) * GROUP_ROWS;
        uint end = first + ceiling(counts[expert], GROUP_ROWS) * GROUP_ROWS;
        for (uint slot = first + counts[expert]; slot < end; slot++) routes.at[1 + slot] = -1;
        if (expert == EXPERTS - 1) routes.at[0] = end;
        cursors[expert] = first;
    }
    barrier();
    for (uint row = THREAD; row < ROWS; row += THREADS) routes.at[1 + atomicAdd(cursors[expert_of(row)], 1)] = row;
}
