"""Internal. Kubernetes: rendering, the lease, evidence, and moving files out of pods."""
