description: Trains a small transformer in PyTorch, on sequences that it generates, until it is stopped.
kind: batch
command: [python3, /opt/cotenant/tiny_training.py]
# An allowance, mostly for PyTorch's libraries and on a GPU for CUDA's context.
memory_mib: 1024
