// The C interface of tensorkiln. cbindgen writes this file from bindings/c/src.
//
// Strings are UTF-8 and end with a zero. A pointer is valid for what its function says, or null:
// a null pointer where none is allowed gives KILN_INVALID. Any number of threads may share a
// KilnModel; a KilnContext is for one thread at a time.

#ifndef TENSORKILN_H
#define TENSORKILN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// How a call ended. After anything but `KILN_OK`, `kiln_last_error` says why.
typedef enum KilnStatus {
  // It succeeded.
  KILN_OK = 0,
  // An argument makes no sense.
  KILN_INVALID = 1,
  // The model is missing, damaged, or of a kind that cannot do this.
  KILN_BAD_MODEL = 2,
  // This machine lacks something that the model needs.
  KILN_UNSUPPORTED = 3,
  // Memory ran out.
  KILN_OUT_OF_MEMORY = 4,
  // The GPU or its driver failed.
  KILN_DEVICE_FAILED = 5,
  // A bug in tensorkiln.
  KILN_INTERNAL = 6,
} KilnStatus;

// The inputs, outputs and states of one user of a model.
typedef struct KilnContext KilnContext;

// A compiled graph or language model, with its weights on their devices.
typedef struct KilnModel KilnModel;

// One turn of a chat.
typedef struct KilnMessage {
  // "system", "user" or "assistant". If the only message has a null role, its text is continued
  // with no chat template.
  const char *role;
  // What was said.
  const char *text;
} KilnMessage;

// Gets each piece of a reply, as whole UTF-8 characters. It returns false to end the reply.
typedef bool (*KilnListener)(const char *text, void *user);

// An input or an output. Its pointers are valid as long as its model is.
typedef struct KilnPort {
  // Its name in the graph.
  const char *name;
  // "f32", "i32", "f16" or "bf16".
  const char *dtype;
  // How many axes it has.
  size_t rank;
  // The largest length of each axis. Elements are in row-major order.
  const size_t *shape;
  // The position in a run's lengths that gives the length of the first axis, or -1 if it is fixed.
  int32_t symbol;
} KilnPort;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Makes a context, with all states zero. After a failure `*context` is null.
enum KilnStatus kiln_context_new(const struct KilnModel *model, struct KilnContext **context);

// Frees a context, or does nothing for null.
void kiln_context_free(struct KilnContext *context);

// Gives the buffer of an input, to be filled before a run, and its size unless `bytes` is null.
// The buffer is valid as long as the context is, and runs leave it unchanged.
enum KilnStatus kiln_context_input(struct KilnContext *context,
                                   const char *name,
                                   void **data,
                                   size_t *bytes);

// Gives the buffer of an output, and unless `bytes` is null how much of it the last run filled.
// The buffer is valid as long as the context is.
enum KilnStatus kiln_context_output(const struct KilnContext *context,
                                    const char *name,
                                    const void **data,
                                    size_t *bytes);

// Runs the graph, with a length for each of its `count` symbols. After the first run in a bucket
// it allocates nothing.
enum KilnStatus kiln_context_run(struct KilnContext *context, const size_t *lengths, size_t count);

// Generates the reply to `count` messages, and calls `listener` on this thread as it grows.
//
// At a `max_tokens` of 0 the model or the context ends the reply. A `temperature` of 0 takes the
// most likely tokens, and a negative one the model's advice. Equal seeds give equal text.
enum KilnStatus kiln_generate(const struct KilnModel *model,
                              const struct KilnMessage *messages,
                              size_t count,
                              size_t max_tokens,
                              float temperature,
                              uint64_t seed,
                              KilnListener listener,
                              void *user);

// Loads a .kiln file. A library with the compiler also takes a GGUF file, a folder of safetensors,
// a Hugging Face name or a graph as text.
//
// `device` is "auto", "cpu", "vulkan" or "vulkan:N"; null means "auto". `threads`, and the
// `context` of a language model, have their defaults at 0. After a failure `*model` is null.
enum KilnStatus kiln_model_load(const char *path,
                                const char *device,
                                size_t threads,
                                size_t context,
                                struct KilnModel **model);

// Frees a model, or does nothing for null. Its contexts stay usable.
void kiln_model_free(struct KilnModel *model);

// Describes the input at `index`, or returns false if there is none.
bool kiln_model_input(const struct KilnModel *model, size_t index, struct KilnPort *port);

// Describes the output at `index`, or returns false if there is none.
bool kiln_model_output(const struct KilnModel *model, size_t index, struct KilnPort *port);

// The largest value of the length at `index` in a run's lengths, or 0 if a run has no such length.
size_t kiln_model_bound(const struct KilnModel *model, size_t index);

// The message of the last call on this thread that failed. It is valid until the next one fails.
const char *kiln_last_error(void);

// The library's version, such as "0.1.0".
const char *kiln_version(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TENSORKILN_H */
