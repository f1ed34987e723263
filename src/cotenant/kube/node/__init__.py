"""Reads a node's GPU stack, switches it for a sharing mode, and restores it afterwards.

Start at `hold`, which takes a node and gives it back. `facts` and `plugins` read the node,
`settings` plans the label changes, and `switch` applies them. `clock_lock` locks and restores
clocks. `choice` picks a node by labels, and `autoscalers` keeps it from being scaled down.
"""
