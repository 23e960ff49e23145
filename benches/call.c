// Times one run of a graph without symbols, through the C interface.
//
//     cc -O2 call.c $(pkg-config --cflags --libs tensorkiln) -o call && ./call softmax.kiln

#include <stdio.h>
#include <tensorkiln.h>
#include <time.h>

enum { RUNS = 100000, ROUNDS = 20 };

static double nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

int main(int argc, char **argv) {
    KilnModel *model;
    KilnContext *context;
    bool failed = kiln_model_load(argc > 1 ? argv[1] : NULL, "cpu", 0, 0, &model) ||
                  kiln_context_new(model, &context);
    double best = 1e300;
    for (int round = 0; round < ROUNDS; round++) {
        double start = nanoseconds();
        for (int run = 0; run < RUNS && !failed; run++) failed = kiln_context_run(context, NULL, 0);
        double each = (nanoseconds() - start) / RUNS;
        if (each < best) best = each;
    }
    if (failed) fprintf(stderr, "error: %s\n", kiln_last_error());
    else printf("%.0f ns a run\n", best);
    return failed;
}
