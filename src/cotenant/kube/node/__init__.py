"""Reads a node's GPU stack, switches it for a sharing mode, and restores it afterwards.

Start at `hold`, which takes a node and gives it back. `facts`, `plugins` and `platforms` read the
node, `settings` plans the label changes, and `switch` applies them. `gpu_modes` and `clock_lock`
cover the GPU settings that outlast a run. `choice` picks a node by labels, and `autoscalers` keeps
it from being scaled down.
"""
