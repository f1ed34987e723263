description: Three levels of a minute each, three times.
concurrency: [2, 4, 8]
trials: 3
duration_s: 60
