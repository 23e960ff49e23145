// Streams a language model's reply from C.
//
//     cc generate.c $(pkg-config --cflags --libs tensorkiln) -o generate
//     ./generate HuggingFaceTB/SmolLM2-135M-Instruct "Hello!"

#include <stdio.h>
#include <tensorkiln.h>

static bool print(const char *text, void *out) {
    return fputs(text, out) >= 0 && fflush(out) == 0;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: generate MODEL PROMPT\n");
        return 2;
    }
    KilnModel *model;
    KilnMessage message = {"user", argv[2]};
    KilnStatus status = kiln_model_load(argv[1], "auto", 0, 0, &model);
    if (status == KILN_OK) status = kiln_generate(model, &message, 1, 64, 0.0f, 0, print, stdout);
    if (status == KILN_OK) putchar('\n');
    else fprintf(stderr, "error: %s\n", kiln_last_error());
    kiln_model_free(model);
    return status != KILN_OK;
}
