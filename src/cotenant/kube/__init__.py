"""Everything that talks to Kubernetes. It knows sites and pods, but nothing of benchmarks.

`client` makes the API calls, `private_values` fills secrets into the manifests that it sends, and
`rbac` lists the rights that it needs. `pods` builds manifests, `agents` builds and calls the pods
that run cotenant's own programs, and `pod_status` reads how a pod is doing. `lease` keeps two jobs
off one node, `cleanup` deletes what a job created, and `trial_pods` tests a site with short-lived
pods. `node` reads and changes the settings of a node.
"""
