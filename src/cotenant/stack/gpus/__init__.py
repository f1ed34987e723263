"""Internal. This machine's own NVIDIA GPUs, as a site of the embedded node."""
