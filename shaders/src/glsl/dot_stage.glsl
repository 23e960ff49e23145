// Prepares the input of `dot.glsl` once for all its workgroups, a row in each workgroup.

#include "common.glsl"
#include "functions.glsl"
#include "input.glsl"
#include "dot_input.glsl"

void main() {
    if (GROUP < SLOTS && row_at(GROUP) >= 0) prepare_row(row_at(GROUP), GROUP);
}
