"""Simulates whether HAMi's scheduler counts a node as its own, as in pkg/scheduler of HAMi 2.10."""

REGISTER, HANDSHAKE = "hami.io/node-nvidia-register", "hami.io/node-handshake"
_TICK_S, _HANDSHAKE_S = 15, 60


class HamiScheduler:
    """A scheduler that checks a `SimulatedNode` at each tick. Call `step` when time has passed."""

    def __init__(self, node, first_tick_s=0):
        self._node, self._next_tick = node, node.now + first_tick_s
        self._reported, self._requested_at = (0, None), {}
        self.has_node = False

    def step(self):
        if self._node.now < self._next_tick:
            return
        self._next_tick += _TICK_S
        annotations = self._node.object["metadata"]["annotations"]
        is_healthy, needs_update = self._check_health(annotations)
        if not is_healthy:
            if self.has_node:
                self.has_node, self._reported = False, (0, None)
                annotations.pop(HANDSHAKE, None)
        elif needs_update and REGISTER in annotations:
            self.has_node = True

    def _check_health(self, annotations):
        count = int(self._node.object["status"]["allocatable"].get("nvidia.com/gpu", 0))
        if is_new := HANDSHAKE not in annotations:
            annotations[HANDSHAKE] = f"Requesting_{self._node.now}"
            self._requested_at[annotations[HANDSHAKE]] = self._node.now
        # A time that it has not written itself is long past.
        since = self._requested_at.get(annotations[HANDSHAKE], float("-inf"))
        is_healthy = count > 0 or self._node.now < since + _HANDSHAKE_S
        before, now = self._reported, (count, annotations.get(REGISTER))
        self._reported = now
        if count == 0:
            return is_healthy and before[0] == 0, is_new
        return True, is_new or now != before
