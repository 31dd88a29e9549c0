# llama-cpp-python forces this option on in CMake's cache, out of reach of -D. A plain variable hides it.
set(LLAMA_BUILD_COMMON OFF)
