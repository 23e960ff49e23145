// Prepares the input of `dot.glsl` once for all its workgroups, a row in each workgroup.

#include "common.glsl"
#include "functions.glsl"
#include "dot_input.glsl"

void main() {
    if (GROUP < ROWS) prepare_row(GROUP, GROUP);
}
