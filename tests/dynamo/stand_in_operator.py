"""A stand-in for Dynamo's operator, which creates a graph's account, Deployments and Services.

The variables, probes, labels and rights are those of the operator's Go source, in its packages
`dynamo`, `discovery` and `runtimeversion`. All else is real: Kubernetes' own controllers make the
pods and their EndpointSlices, and remove everything with the graph.
"""

import contextlib
import re
import threading

from cotenant.stack.node.layout import API_PORT, NODE_IP
from tests.gpu.cluster import ApiError, Cluster

_GRAPHS = "/apis/nvidia.com/v1beta1/dynamographdeployments"
_RBAC = "rbac.authorization.k8s.io"
_DISCOVERABLE = {
    "nvidia.com/dynamo-discovery-backend": "kubernetes",
    "nvidia.com/dynamo-discovery-enabled": "true",
}
_READ = ["get", "list", "watch"]
_RULES = [
    {"apiGroups": [""], "resources": ["endpoints", "pods"], "verbs": _READ},
    {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": _READ},
    {
        "apiGroups": ["nvidia.com"],
        "resources": ["dynamoworkermetadatas"],
        "verbs": [*_READ, "create", "update", "patch", "delete"],
    },
]
_ANY_OBJECT = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
_WORKER_METADATA = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "dynamoworkermetadatas.nvidia.com"},
    "spec": {
        "group": "nvidia.com",
        "scope": "Namespaced",
        "names": {"kind": "DynamoWorkerMetadata", "plural": "dynamoworkermetadatas"},
        "versions": [
            {
                "name": "v1alpha1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": _ANY_OBJECT},
            }
        ],
    },
}
# The node's API server listens on its loopback, and nothing serves the address that a real
# cluster's pods use. So a pod on the node's own network passes the pods' connections on.
_RELAY_PORT = API_PORT + 1
_RELAY = f"""
import asyncio
async def copy(reader, writer):
    try:
        while data := await reader.read(65536):
            writer.write(data)
    finally:
        writer.close()
async def relay(reader, writer):
    answers, requests = await asyncio.open_connection("127.0.0.1", {API_PORT})
    await asyncio.gather(copy(reader, requests), copy(answers, writer), return_exceptions=True)
async def main():
    await (await asyncio.start_server(relay, "{NODE_IP}", {_RELAY_PORT})).serve_forever()
asyncio.run(main())
"""


@contextlib.contextmanager
def dynamo_operator(node, python, host_paths):
    """Reconcile every DynamoGraphDeployment on the node for the duration of the block.

    `python` runs the API relay pod, and must be inside one of `host_paths`.
    """
    cluster, stopping, errors = Cluster(node), threading.Event(), []

    def control():
        done = set()
        while not stopping.wait(0.3):
            try:
                for graph in cluster.get(_GRAPHS)["items"]:
                    if (uid := graph["metadata"]["uid"]) not in done:
                        done.add(uid)
                        _reconcile(cluster, graph)
            except (ApiError, ValueError) as error:
                errors.append(error)

    cluster.apply("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", _WORKER_METADATA)
    cluster.create("/api/v1/namespaces/kube-system/pods", _relay_pod(node, python, host_paths))
    controller = threading.Thread(target=control, daemon=True)
    controller.start()
    try:
        yield
    finally:
        stopping.set()
        controller.join()
        cluster.delete("/api/v1/namespaces/kube-system/pods/api-relay")
        cluster.close()
    assert errors == []


def _relay_pod(node, python, host_paths):
    paths = {f"v{number}": path for number, path in enumerate(host_paths)}
    container = {
        "name": "main",
        "image": node.image,
        "command": [str(python), "-c", _RELAY],
        "volumeMounts": [{"name": k, "mountPath": v, "readOnly": True} for k, v in paths.items()],
    }
    spec = {
        "hostNetwork": True,
        "containers": [container],
        "volumes": [{"name": name, "hostPath": {"path": path}} for name, path in paths.items()],
        "tolerations": [{"operator": "Exists"}],
        "terminationGracePeriodSeconds": 0,
    }
    return {"metadata": {"name": "api-relay"}, "spec": spec}


def _reconcile(cluster, graph):
    name, namespace, uid = (graph["metadata"][key] for key in ("name", "namespace", "uid"))
    owner = {"apiVersion": graph["apiVersion"], "kind": graph["kind"], "name": name, "uid": uid}

    def add(group, plural, object_name, labels=(), **fields):
        metadata = {"name": object_name, "labels": dict(labels), "ownerReferences": [owner]}
        cluster.create(f"{group}/namespaces/{namespace}/{plural}", {"metadata": metadata, **fields})

    if not all(map(_has_version, graph["spec"]["components"])):
        raise ValueError(f"{name} needs runtimeVersionOverride: its image's tag is no version")
    account = f"{name}-k8s-service-discovery"
    add("/api/v1", "serviceaccounts", account)
    add(f"/apis/{_RBAC}/v1", "roles", account, rules=_RULES)
    add(
        f"/apis/{_RBAC}/v1",
        "rolebindings",
        account,
        subjects=[{"kind": "ServiceAccount", "name": account, "namespace": namespace}],
        roleRef={"apiGroup": _RBAC, "kind": "Role", "name": account},
    )
    for component in graph["spec"]["components"]:
        object_name = f"{name}-{component['name'].lower()}"
        selector = {"nvidia.com/selector": object_name}
        template = component["podTemplate"]
        defaults = _default_container(component["type"], name, namespace)
        [container] = template["spec"]["containers"]
        variables = {each["name"]: each for each in (*defaults["env"], *container["env"])}
        container = defaults | container | {"env": list(variables.values())}
        labels = template["metadata"]["labels"] | selector | _DISCOVERABLE
        # The user's pod spec is merged over the operator's own.
        spec = {"serviceAccountName": account, "securityContext": {"fsGroup": 1000}}
        pod = {
            "metadata": template["metadata"] | {"labels": labels},
            "spec": spec | template["spec"] | {"containers": [container]},
        }
        deployment = {"replicas": 1, "selector": {"matchLabels": selector}, "template": pod}
        add("/apis/apps/v1", "deployments", object_name, spec=deployment)
        [port] = defaults["ports"]
        ports = [{"name": port["name"], "port": port["containerPort"]}]
        service = {"selector": selector, "ports": ports}
        add("/api/v1", "services", object_name, _DISCOVERABLE, spec=service)


def _has_version(component):
    image = component["podTemplate"]["spec"]["containers"][0]["image"]
    tag = image.partition("@")[0].rpartition("/")[2].partition(":")[2]
    return component.get("runtimeVersionOverride") or re.fullmatch(r"v?\d+\.\d+\.\d+(-.+)?", tag)


def _default_container(kind, graph, namespace):
    dynamo_namespace = f"{namespace}-{graph}"
    values = {
        "CONTAINER_NAME": "main",
        "DYN_NAMESPACE": dynamo_namespace,
        "DYN_COMPONENT": kind,
        "DYN_PARENT_DGD_K8S_NAME": graph,
        "DYN_PARENT_DGD_K8S_NAMESPACE": namespace,
        "DYN_DISCOVERY_BACKEND": "kubernetes",
        "KUBERNETES_SERVICE_HOST": NODE_IP,
        "KUBERNETES_SERVICE_PORT": str(_RELAY_PORT),
    }
    if kind == "frontend":
        port = {"name": "http", "containerPort": 8000}
        values |= {"DYN_HTTP_PORT": "8000", "DYN_NAMESPACE_PREFIX": dynamo_namespace}
        values |= {"DYN_NAMESPACE_PREFIX_STRICT": "true"}
    else:
        port = {"name": "system", "containerPort": 9090}
        values |= {
            "DYN_SYSTEM_ENABLED": "true",
            "DYN_SYSTEM_PORT": "9090",
            "DYN_SYSTEM_USE_ENDPOINT_HEALTH_STATUS": '["generate"]',
            "DYN_HEALTH_CHECK_ENABLED": "false",
            "DYN_NAMESPACE_WORKER_SUFFIX": "0123abcd",
        }
    env = [{"name": name, "value": value} for name, value in values.items()]
    for field in ("name", "namespace", "uid"):
        source = {"fieldRef": {"fieldPath": f"metadata.{field}"}}
        env.append({"name": f"POD_{field.upper()}", "valueFrom": source})
    # A frontend sees a worker only after this probe passes. The real operator's period is 10 s.
    ready = {"httpGet": {"path": "/health", "port": port["name"]}, "periodSeconds": 2}
    return {"env": env, "ports": [port], "readinessProbe": ready | {"timeoutSeconds": 4}}
