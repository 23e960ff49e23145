/* Stands in for the Vulkan loader at REAL_LOADER. It makes call number FAIL_AT fail, and at exit
 * writes to REPORT, as JSON: the name of that call, the number of calls that can fail, the number
 * of objects that were never destroyed, the bytes that were allocated and not imported, the bytes
 * of all copies that were recorded, and how often each function was called.
 * With KIND set, every device claims to be of that VkPhysicalDeviceType, and to have its first heap
 * twice. It lacks the extension that WITHOUT names. SUBGROUPS gives its smallest and its largest
 * subgroup, and the stages in which a size can be asked for. */

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OUT_OF_HOST_MEMORY = -1, OUT_OF_DEVICE_MEMORY = -2, DEVICE_LOST = -4 };

/* Each function with its error, or 0 if it cannot fail, and the objects that it adds. */
#define OBJECT(X, kind) X(Create##kind, OUT_OF_DEVICE_MEMORY, 1) X(Destroy##kind, 0, -1)
#define FUNCTIONS(X)                                                \
    X(EnumerateInstanceExtensionProperties, OUT_OF_HOST_MEMORY, 0)  \
    X(CreateInstance, OUT_OF_HOST_MEMORY, 0)                        \
    X(EnumeratePhysicalDevices, OUT_OF_HOST_MEMORY, 0)              \
    X(EnumerateDeviceExtensionProperties, OUT_OF_HOST_MEMORY, 0)    \
    OBJECT(X, Device) OBJECT(X, Buffer) OBJECT(X, CommandPool)      \
    OBJECT(X, Semaphore) OBJECT(X, PipelineLayout)                  \
    OBJECT(X, PipelineCache) OBJECT(X, ShaderModule)                \
    X(CreateComputePipelines, OUT_OF_HOST_MEMORY, 1)                \
    X(DestroyPipeline, 0, -1)                                       \
    X(AllocateMemory, OUT_OF_DEVICE_MEMORY, 1) X(FreeMemory, 0, -1) \
    X(MapMemory, OUT_OF_HOST_MEMORY, 0)                             \
    X(BindBufferMemory, OUT_OF_DEVICE_MEMORY, 0)                    \
    X(AllocateCommandBuffers, OUT_OF_DEVICE_MEMORY, 0)              \
    X(BeginCommandBuffer, OUT_OF_DEVICE_MEMORY, 0)                  \
    X(CmdCopyBuffer, 0, 0)                                          \
    X(EndCommandBuffer, OUT_OF_DEVICE_MEMORY, 0)                    \
    X(QueueSubmit, DEVICE_LOST, 0) X(WaitSemaphores, DEVICE_LOST, 0)

/* All of them take at most six integers or pointers, which travel in registers alike. */
#define PARAMETERS void *a, void *b, void *c, void *d, void *e, void *f
typedef int (*Function)(PARAMETERS);
typedef void *(*Finder)(void *, const char *);

static atomic_int calls, alive;
static atomic_long allocated, copied;
static const char *failed = "none";

/* How VkMemoryAllocateInfo begins. The structures of its chain have the first two fields. */
struct Allocation {
    int type;
    const struct Allocation *next;
    long size;
};

static long own_bytes(const struct Allocation *allocation) {
    enum { IMPORT_HOST_POINTER = 1000178000 };
    for (const struct Allocation *link = allocation; link; link = link->next)
        if (link->type == IMPORT_HOST_POINTER) return 0;
    return allocation->size;
}

struct Extension {
    char name[256];
    int version;
};

static void hide(struct Extension *extensions, int count) {
    for (int at = 0; extensions && getenv("WITHOUT") && at < count; at++)
        if (!strcmp(extensions[at].name, getenv("WITHOUT"))) extensions[at].name[0] = '_';
}

static int call(Function real, const char *name, int error, int objects, PARAMETERS) {
    /* No wait times out, so that polling does not change the numbers of the calls between runs. */
    if (!strcmp(name, "WaitSemaphores")) c = (void *)-1;
    if (error && ++calls == atoi(getenv("FAIL_AT"))) {
        failed = name;
        /* A device that is lost has stopped working, so its work must end first. */
        if (!strcmp(name, "WaitSemaphores")) real(a, b, c, d, e, f);
        return error;
    }
    alive += objects;
    if (!strcmp(name, "AllocateMemory")) allocated += own_bytes(b);
    if (!strcmp(name, "CmdCopyBuffer")) copied += ((long *)e)[2];
    int result = real(a, b, c, d, e, f);
    if (!strcmp(name, "EnumerateDeviceExtensionProperties")) hide(d, *(int *)c);
    return result;
}

#define WRAPPER(name, error, objects)                                      \
    static Function real_##name;                                           \
    static atomic_int count_##name;                                        \
    static int name(PARAMETERS) {                                          \
        count_##name++;                                                    \
        return call(real_##name, #name, error, objects, a, b, c, d, e, f); \
    }
FUNCTIONS(WRAPPER)

/* It has ten parameters, of which the last four are on the stack. */
#define MORE void *g, void *h, void *i, void *j
static void (*real_barrier)(PARAMETERS, MORE);
static atomic_int barriers;
static void barrier(PARAMETERS, MORE) {
    barriers++;
    real_barrier(a, b, c, d, e, f, g, h, i, j);
}

static void (*real_properties)(void *, int *);
static void other_properties(void *device, int *properties) {
    enum { DEVICE_TYPE = 4 };
    real_properties(device, properties);
    properties[DEVICE_TYPE] = atoi(getenv("KIND"));
}

/* VkPhysicalDeviceSubgroupSizeControlProperties, whose first two fields every link has. */
struct Subgroups {
    int type;
    struct Subgroups *next;
    int smallest, largest, count, stages;
};

static void (*real_chain)(void *, struct Subgroups *);
static void other_subgroups(void *device, struct Subgroups *link) {
    enum { SIZE_CONTROL = 1000225000 };
    for (real_chain(device, link); link; link = link->next)
        if (link->type == SIZE_CONTROL)
            sscanf(getenv("SUBGROUPS"), "%d %d %d", &link->smallest, &link->largest, &link->stages);
}

/* VkPhysicalDeviceMemoryProperties. */
struct Memory {
    int types[65], heap_count;
    struct { long size, flags; } heaps[16];
};

static void (*real_memory)(void *, struct Memory *);
static void other_memory(void *device, struct Memory *memory) {
    real_memory(device, memory);
    memory->heaps[memory->heap_count++] = memory->heaps[0];
}

static Finder find_for_device;
static void *get_device_address(void *device, const char *wanted);

static void *wrap(const char *wanted, void *found) {
#define REPLACE(name, error, objects) \
    if (found && !strcmp(wanted, "vk" #name)) return real_##name = found, name;
    FUNCTIONS(REPLACE)
    if (found && !strcmp(wanted, "vkCmdPipelineBarrier")) return real_barrier = found, barrier;
    if (found && !strcmp(wanted, "vkGetDeviceProcAddr"))
        return find_for_device = found, get_device_address;
    if (found && getenv("KIND") && !strcmp(wanted, "vkGetPhysicalDeviceProperties"))
        return real_properties = found, other_properties;
    if (found && getenv("KIND") && !strcmp(wanted, "vkGetPhysicalDeviceMemoryProperties"))
        return real_memory = found, other_memory;
    if (found && getenv("SUBGROUPS") && !strcmp(wanted, "vkGetPhysicalDeviceProperties2"))
        return real_chain = found, other_subgroups;
    return found;
}

static void *get_device_address(void *device, const char *wanted) {
    return wrap(wanted, find_for_device(device, wanted));
}

void *vkGetInstanceProcAddr(void *instance, const char *wanted) {
    Finder find = dlsym(dlopen(getenv("REAL_LOADER"), RTLD_NOW), "vkGetInstanceProcAddr");
    return wrap(wanted, find(instance, wanted));
}

__attribute__((destructor)) static void report(void) {
    FILE *file = fopen(getenv("REPORT"), "w");
    fprintf(file, "{\"failed\": \"%s\", \"calls\": %d, \"alive\": %d", failed, calls, alive);
#define COUNT(name, error, objects) fprintf(file, ", \"" #name "\": %d", count_##name);
    FUNCTIONS(COUNT)
    fprintf(file, ", \"CmdPipelineBarrier\": %d", barriers);
    fprintf(file, ", \"allocated\": %ld, \"copied\": %ld}", allocated, copied);
    fclose(file);
}
