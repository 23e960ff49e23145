// The limits of this x86 processor, to hold beside the columns of `kiln bench --profile`.
//
//     cc -O2 -march=native -fopenmp peaks.c -o peaks && OMP_NUM_THREADS=2 ./peaks
//
// With -march=haswell it gives the limits of AVX2. With an argument, it only reads. Each figure
// is the median of seven rounds.

#include <immintrin.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifdef __AVX512VNNI__
typedef __m512 Floats;
typedef __m512i Bytes;
#define DOT _mm512_dpbusd_epi32
#else
typedef __m256 Floats;
typedef __m256i Bytes;
#define DOT(sum, a, b) _mm256_add_epi16(sum, _mm256_maddubs_epi16(a, b))
#endif

enum { MEMORY = 1 << 30, RUNS = 4, SUMS = 12, STEPS = 1 << 23, ROUNDS = 7 };
#define HIDE(vector) __asm__ volatile("" : "+v"(vector))
#define EACH(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < count; index++)

static Bytes *memory;

// Each function gives the work of one thread. Several runs of memory are read faster than one.
static double reading(void) {
    size_t length = MEMORY / sizeof(Bytes) / omp_get_num_threads() / RUNS - 9;
    Bytes *own = memory + omp_get_thread_num() * RUNS * length, sum = {0};
    for (size_t at = 0; at < length; at++) EACH(run, RUNS) sum ^= own[run * length + at];
    HIDE(sum);
    return RUNS * length * sizeof(Bytes);
}

static double floats(void) {
    Floats sums[SUMS] = {0}, x = {0};
    for (int step = 0; step < STEPS; step++) EACH(at, SUMS) {
        HIDE(x);
        sums[at] += x * x;
        HIDE(sums[at]);
    }
    return 2.0 * STEPS * SUMS * sizeof(Floats) / sizeof(float);
}

static double bytes(void) {
    Bytes sums[SUMS] = {0}, x = {0};
    for (int step = 0; step < STEPS; step++) EACH(at, SUMS) {
        HIDE(x);
        sums[at] = DOT(sums[at], x, x);
        HIDE(sums[at]);
    }
    return 2.0 * STEPS * SUMS * sizeof(Bytes);
}

static int by_size(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static void report(const char *unit, double (*work)(void)) {
    double rates[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        double start = omp_get_wtime(), total = 0;
#pragma omp parallel reduction(+ : total)
        total += work();
        rates[round] = total / (omp_get_wtime() - start) / 1e9;
    }
    qsort(rates, ROUNDS, sizeof *rates, by_size);
    printf("%8.1f %s, and at best %.1f\n", rates[ROUNDS / 2], unit, rates[ROUNDS - 1]);
}

int main(int count, char **arguments) {
    if (!(memory = aligned_alloc(2 << 20, MEMORY))) return perror("peaks"), 1;
    madvise(memory, MEMORY, MADV_HUGEPAGE);
    memset(memory, 1, MEMORY);
    report("GB/s read", reading);
    if (count > 1) return 0;
    report("GFLOP/s in f32", floats);
    report("GOP/s in int8", bytes);
}
