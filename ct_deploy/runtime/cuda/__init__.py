"""The little of CUDA that the engines need, through cuda-bindings."""
