# llama-cpp-python turns on this library of llama.cpp's own tools, which it never loads.
set(LLAMA_BUILD_COMMON OFF)
