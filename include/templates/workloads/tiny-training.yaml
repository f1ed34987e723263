description: Trains a small transformer in PyTorch, on sequences that it generates, until it is stopped.
kind: batch
command: [python3, /opt/cotenant/tiny_training.py]
# An allowance, not a measurement. Most of it is for CUDA's context and libraries.
memory_mib: 1536
