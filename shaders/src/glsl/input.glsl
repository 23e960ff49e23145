// The rows of a matmul's input. Workgroups count them in slots: in order, or, where each row has
// its own expert, as `routes.glsl` has sorted them.

#ifdef ROUTES_AT
#define SLOTS Words(advance(workspace, ROUTES_AT)).at[0]
// -1 for a slot that is empty. The first slot of a tile never is.
#define row_at(slot) Ints(advance(workspace, ROUTES_AT)).at[1 + (slot)]
#else
#define SLOTS ROWS
#define row_at(slot) ((slot) < ROWS ? int(slot) : -1)
#endif

// A row that can be read in a slot's place.
#define some_row(slot) max(row_at(slot), 0)

#ifdef EXPERTS
#define expert_of(row) uint(clamp(Ints(arguments[CHOSEN]).at[row], 0, EXPERTS - 1))
#else
#define expert_of(row) 0
#endif

// Four neighbouring values, which are zero past the depth.
vec4 input_quad(int row, uint quad) {
    vec4 values = input_values(row, int(4 * min(quad, (DEPTH - 1) / 4)));
    return mix(vec4(0), values, lessThan(4 * quad + uvec4(0, 1, 2, 3), uvec4(DEPTH)));
}
