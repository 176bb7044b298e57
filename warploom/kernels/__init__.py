"""The CuTe DSL kernels, and what compiles and stores them. Nothing here imports torch."""
