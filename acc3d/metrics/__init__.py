"""Image, mesh and distribution metrics, shared by validation and benchmarks."""
