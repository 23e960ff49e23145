// Orders a dispatch after earlier ones with a counter, in place of a barrier. Every workgroup waits
// until `turn` workgroups have finished, and then counts itself. So it can start early, and have
// its weights on their way. `Gpu::in_order` is why those that it waits for have started.

#if CHAINED
VIEW(Progress, uint, 4, coherent);

// About a second. After that the run is lost: nobody waits any more, and the host is told.
const uint PATIENCE = 1u << 21, GIVEN_UP = 1u << 31;

bool awaited = false;

// All threads must call it, before they touch anything but weights and lengths. It needs no fence:
// what others write is read past this multiprocessor's cache, and only after the loop has ended.
void await() {
    if (awaited) return;
    awaited = true;
    if (THREAD == 0 && turn > 0) {
        uint finished = 0;
        [[dont_unroll]] for (uint polls = 0; finished < turn && polls < PATIENCE; polls++) {
            finished = atomicLoad(Progress(progress).at[0], gl_ScopeDevice, 0, 0);
        }
        if (finished < turn) {
            atomicOr(Progress(progress).at[0], GIVEN_UP);
            Progress(alarm).at[0] = 1;
        }
    }
    barrier();
}

void work();

void main() {
#ifndef AWAITS
    await();
#endif
    work();
    await();
    barrier();
    if (THREAD == 0) atomicAdd(Progress(progress).at[0], 1, gl_ScopeDevice, gl_StorageSemanticsBuffer, gl_SemanticsRelease);
}

#define main work
#else
#define await()
#endif
