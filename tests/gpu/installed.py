"""The API objects that the stacks' charts would install."""

import re

from cotenant.common.retry import wait_until
from tests.gpu.cluster import ApiError

KAI_QUEUES = "/apis/scheduling.run.ai/v2/queues"
VOLCANO_QUEUES = "/apis/scheduling.volcano.sh/v1beta1/queues"
DRA_DRIVER = "gpu.nvidia.com"

_TEXT = {"type": "string"}
_ANY_OBJECT = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


def _object(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


_TEXT_MAP = {"type": "object", "additionalProperties": _TEXT}
_COMPONENT = _object(
    required=["name"],
    name=_TEXT,
    type=_TEXT | {"enum": ["frontend", "worker", "prefill", "decode", "planner"]},
    sharedMemorySize=_TEXT,
    runtimeVersionOverride=_TEXT,
    replicas={"type": "integer", "minimum": 0},
    podTemplate=_object(
        metadata=_object(labels=_TEXT_MAP, annotations=_TEXT_MAP),
        spec=_ANY_OBJECT
        | _object(["containers"], containers={"type": "array", "items": _ANY_OBJECT}),
    ),
)
_GRAPH = _object(
    required=["components"],
    backendFramework=_TEXT | {"enum": ["vllm", "sglang", "trtllm"]},
    components={
        "type": "array",
        "items": _COMPONENT,
        "x-kubernetes-list-type": "map",
        "x-kubernetes-list-map-keys": ["name"],
    },
)
_WEBHOOK = {
    "name": "vgpu.hami.io",
    "admissionReviewVersions": ["v1"],
    "sideEffects": "None",
    "clientConfig": {"service": {"namespace": "kube-system", "name": "hami-scheduler"}},
    "rules": [],
}


# OpenShift admits a pod outside the restricted SCC only if its creator may use a wider SCC.
_MAY_USE_PRIVILEGED = (
    "authorizer.group('security.openshift.io').resource('securitycontextconstraints')"
    ".namespace(request.namespace).name('privileged').check('use').allowed()"
)
_IS_RESTRICTED = (
    "!has(object.spec.hostPID) && !has(object.spec.hostIPC)"
    " && (!has(object.spec.volumes) || object.spec.volumes.all(v, !has(v.hostPath)))"
    " && object.spec.containers.all(c, !has(c.securityContext))"
)
_POD_CREATION = {
    "apiGroups": [""],
    "apiVersions": ["v1"],
    "operations": ["CREATE"],
    "resources": ["pods"],
}
_SCC_POLICY = {
    "matchConstraints": {"resourceRules": [_POD_CREATION]},
    "matchConditions": [{"name": "ours", "expression": "request.namespace == 'cotenant'"}],
    "validations": [
        {
            "expression": f"({_IS_RESTRICTED}) || {_MAY_USE_PRIVILEGED}",
            "message": "unable to validate against any security context constraint",
            "reason": "Forbidden",
        }
    ],
}


def install(cluster, profile):
    """Install the profile's objects, and return the paths of those to delete afterwards."""
    paths = []

    def add(api_version, kind, name, **fields):
        plural = re.sub("ys$", "ies", kind.lower() + ("es" if kind.endswith("s") else "s"))
        body = {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields}
        _retry_until_served(lambda: cluster.apply(f"/apis/{api_version}/{plural}", body))
        paths.append(f"/apis/{api_version}/{plural}/{name}")

    def define(api_version, kind, scope, spec):
        (group, version), plural = api_version.split("/"), f"{kind.lower()}s"
        schema = {"openAPIV3Schema": _object(spec=spec, status=_ANY_OBJECT)}
        definition = {
            "group": group,
            "scope": scope,
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        }
        name = f"{plural}.{group}"
        add("apiextensions.k8s.io/v1", "CustomResourceDefinition", name, spec=definition)

    define("nvidia.com/v1beta1", "DynamoGraphDeployment", "Namespaced", _GRAPH)
    kai, volcano = "scheduling.run.ai/v2", "scheduling.volcano.sh/v1beta1"
    for api_version in (kai, volcano):
        define(api_version, "Queue", "Cluster", _ANY_OBJECT)
    paths.clear()  # The kinds stay, since removing one takes seconds.
    if profile.has_kai:
        add(kai, "Queue", "default-queue", spec={})
    if "volcano" in profile.stacks:
        add(volcano, "Queue", "default", spec={})
    if profile.runtime == "class":
        add("node.k8s.io/v1", "RuntimeClass", "nvidia", handler="runc")
    admission = "admissionregistration.k8s.io/v1"
    if "hami" in profile.stacks:
        add(admission, "MutatingWebhookConfiguration", "hami-webhook", webhooks=[_WEBHOOK])
    if "dra" in profile.stacks:
        attributes = f"device.attributes['{DRA_DRIVER}']"
        is_gpu = f"device.driver == '{DRA_DRIVER}' && {attributes}.type == 'gpu'"
        selectors = [{"cel": {"expression": is_gpu}}]
        add("resource.k8s.io/v1", "DeviceClass", DRA_DRIVER, spec={"selectors": selectors})
    if profile.has_scc:
        add(admission, "ValidatingAdmissionPolicy", "scc", spec=_SCC_POLICY)
        binding = {"policyName": "scc", "validationActions": ["Deny"]}
        add(admission, "ValidatingAdmissionPolicyBinding", "scc", spec=binding)
    return paths


def _retry_until_served(request):
    """Send a request, and retry on 404, since a new kind is unknown for a moment."""

    def is_served():
        try:
            request()
        except ApiError as error:
            if error.status != 404:
                raise
            return False
        return True

    if not wait_until(is_served, 30, 0.1):
        request()  # Raises the server's own error.
