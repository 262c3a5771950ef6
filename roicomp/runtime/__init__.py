"""Running compiled kernels: arrays, memory, threads and the cache. Imports no xDSL, so a warm start is quick."""
