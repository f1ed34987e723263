description: Two short levels, once. A first look, too short for tail latencies.
concurrency: [2, 4]
trials: 1
duration_s: 15
