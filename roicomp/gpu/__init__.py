"""CUDA: a lowering and passes that suit a GPU, the PTX back end, and the launcher with its driver."""
