"""Everything that talks to Kubernetes. It knows sites and pods, but nothing of benchmarks.

`client` makes the API calls. `pods` and `agents` build manifests, and
`pod_status` reads how a pod is doing. `lease` keeps two jobs off one node, `cleanup` deletes what a
job created, and `trial_pods` tries a site with short-lived pods. `node` reads and changes the
settings of a node.
"""
