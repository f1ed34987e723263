"""The warehouse side of planning: saved simulations, and the measurements that plans use."""
