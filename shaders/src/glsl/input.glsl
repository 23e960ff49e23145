// Four neighbouring values of a matmul's input, which are zero past its depth.

vec4 input_quad(uint row, uint quad) {
    vec4 values = input_values(int(row), int(4 * min(quad, (DEPTH - 1) / 4)));
    return mix(vec4(0), values, lessThan(4 * quad + uvec4(0, 1, 2, 3), uvec4(DEPTH)));
}
