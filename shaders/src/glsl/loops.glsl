// Loop nests. A team of threads shares each row that has reductions; without any, each thread
// takes one element.

#include "common.glsl"
#include "functions.glsl"

void run(const uint nest) {
    uint group = GROUP - FIRST_GROUP(nest);
    const uint team = TEAM(nest), columns = COLUMNS(nest);
    uint rows = ROWS(nest);
    if (team == 0) {
        uint element = group * THREADS + THREAD;
        if (element >= rows * columns) return;
        store(nest, results(nest, int(element / columns), int(element % columns), vec2(0)));
        return;
    }
    uint first = group * (THREADS / max(team, 1)), row = first + THREAD / max(team, 1);
    if (first >= rows) return;
    reduce_row(nest, int(min(row, rows - 1)), max(team, 1));
    for (uint column = THREAD % max(team, 1); column < columns && row < rows; column += team) {
        store(nest, results(nest, int(row), int(column), vec2(0)));
    }
}

void main() {
#define is_own(nest) owns(nest, GROUP)
    FOR_ONE_OF(PARTS, is_own, run);
}
