"""Running compiled kernels: arrays, memory, threads and the cache. No xDSL, so a warm start is quick."""
