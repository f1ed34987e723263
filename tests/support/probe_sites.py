"""A site `lab`, on the node `a`, that has an image for every probe."""

import yaml

from cotenant.common.paths import bundled_dir
from cotenant.config.catalogue import Catalogue
from cotenant.config.probe_templates import Probe

_BUNDLED = bundled_dir() / "include/templates"


def catalogue_with(folder, allowed=None, like="example", mode_options=None, **changes):
    """With `mode_options`, it also has the mode `ours`."""
    images = {name: {"image": f"tools/{name}:1"} for name in Catalogue([_BUNDLED]).names(Probe)}
    own = {"node": "a", "runtimes": images, "probes": allowed or {}}
    _copy(f"sites/{like}", folder / "sites/lab.yaml", own | changes)
    if mode_options:
        _copy("modes/cpu_shared", folder / "modes/ours.yaml", {"options": mode_options})
    return Catalogue([_BUNDLED, folder])


def _copy(source, target, changes):
    target.parent.mkdir(exist_ok=True)
    template = yaml.safe_load((_BUNDLED / f"{source}.yaml").read_text())
    target.write_text(yaml.safe_dump(template | changes))
