"""The example of a batch job: trains a small transformer to reverse sequences, until it is stopped.

Each step is a forward pass, a backward pass and an AdamW update on newly generated sequences, and
prints its number and loss. COTENANT_DEVICE is `cpu` or `cuda`. PyTorch takes its number of threads
from OMP_NUM_THREADS.
"""

import itertools
import os
import sys

import torch
from torch import nn

_SYMBOLS = 32
_HEADS = 4
# The width, layers, sequence length and batch size. A GPU would be all but idle at a CPU's sizes.
_SIZES = {"cpu": (64, 2, 16, 32), "cuda": (256, 4, 128, 16)}


def main() -> None:
    device = os.environ.get("COTENANT_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"This job was given a GPU, but PyTorch {torch.__version__} cannot use CUDA.")
    width, layers, length, batch = _SIZES[device]
    torch.manual_seed(0)
    symbols, places = nn.Embedding(_SYMBOLS, width), nn.Embedding(length, width)
    blocks = [
        nn.TransformerEncoderLayer(width, _HEADS, 4 * width, 0.0, batch_first=True, norm_first=True)
        for _ in range(layers)
    ]
    body = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, _SYMBOLS))
    model = nn.ModuleList([symbols, places, body]).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3)
    print(f"PyTorch {torch.__version__} on {device}, threads: {torch.get_num_threads()}")

    for step in itertools.count(1):
        sequences = torch.randint(_SYMBOLS, (batch, length), device=device)
        scores = body(symbols(sequences) + places.weight)
        # Smoothing keeps the gradients from vanishing into denormal numbers once the task is
        # learnt. Those would slow a CPU down in the middle of a measurement.
        loss = nn.functional.cross_entropy(
            scores.flatten(0, 1), sequences.flip(1).flatten(), label_smoothing=0.1
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        # Reading the loss waits for the GPU, so a step is done when it is printed.
        print(f"step {step} loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main()
