# Included in each project of llama-cpp-python when the tests install it, to shorten its compilation. No test needs
# speed from its CPU backend, or its common library, which the package turns on in the cache. These shadow the cache.
set(LLAMA_BUILD_COMMON OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -foptimize-sibling-calls -DNDEBUG")
