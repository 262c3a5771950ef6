"""The `roi`, `taps` and `simd` dialects. They need xDSL alone, so other compilers can import them."""
