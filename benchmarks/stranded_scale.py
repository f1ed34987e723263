"""Measures what reading a large made-up cluster costs, beside parsing its JSON alone.

Times are CPU time. The ratio is that of the larger cluster.
"""

import json
import random
from functools import partial

from benchmarks.comparison import alternate, cpu_seconds, print_figures, print_machine, print_ratio
from cotenant.planning.stranded.analysis import stranded
from tests.support import kube_objects as k


def made_up(nodes):
    """Return a saved cluster with eight GPU pods and twelve other pods for each node.

    The pods have some hundred shapes, and a few are pending.
    """
    draw, objects = random.Random(0), []
    for number in range(nodes):
        name = f"n{number}"
        objects += [k.hami_node(name, 8), *(k.daemon(f"{name}-d{n}", name) for n in range(12))]
        for gpu in range(8):
            share = {"mib": 2048 * draw.randint(1, 20), "cpu": draw.randint(1, 8)}
            where = {"on": name, "gpu": gpu} if draw.random() < 0.98 else {"on": None}
            objects.append(k.hami_pod(f"{name}-p{gpu}", **where, **share))
    return k.saved(*objects)


def main() -> None:
    print_machine()
    for nodes in (200, 2000):
        file = made_up(nodes)
        sides = {
            "stranded": partial(cpu_seconds, partial(stranded, [file])),
            "json.loads": partial(cpu_seconds, partial(json.loads, file.content)),
        }
        times = alternate(sides, rounds=3)
        print(f"{nodes} nodes, {20 * nodes} pods, {len(file.content) >> 20} MiB")
        print_figures(times, "s")
    print_ratio(times["stranded"], times["json.loads"])


if __name__ == "__main__":
    main()
