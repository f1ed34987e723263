"""Records a device's power draw at idle and under load, as training data for power models.

`steps` holds the tasks, `pods` builds their pods, and `recorder` times each step and
stores its samples. The meters are read by `node_meters` (NVML and RAPL) and `prometheus`.
"""
