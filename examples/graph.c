// Runs a graph from C. It fills the first input with 0, 1, 2, ... and prints the first output.
//
//     cc graph.c $(pkg-config --cflags --libs tensorkiln) -o graph && ./graph softmax.kiln

#include <stdio.h>
#include <stdlib.h>
#include <tensorkiln.h>

static void check(KilnStatus status) {
    if (status != KILN_OK) {
        fprintf(stderr, "error: %s\n", kiln_last_error());
        exit(1);
    }
}

int main(int argc, char **argv) {
    KilnModel *model;
    KilnContext *context;
    KilnPort input, output;
    check(kiln_model_load(argc > 1 ? argv[1] : "softmax.kiln", "auto", 0, 0, &model));
    check(kiln_context_new(model, &context));
    if (!kiln_model_input(model, 0, &input) || !kiln_model_output(model, 0, &output)) return 1;

    float *x;
    const float *y;
    size_t bytes;
    check(kiln_context_input(context, input.name, (void **)&x, &bytes));
    for (size_t i = 0; i < bytes / sizeof *x; i++) x[i] = (float)i;
    check(kiln_context_run(context, NULL, 0));
    check(kiln_context_output(context, output.name, (const void **)&y, &bytes));
    for (size_t i = 0; i < bytes / sizeof *y; i++) printf("%.9g\n", y[i]);

    kiln_context_free(context);
    kiln_model_free(model);
    return 0;
}
