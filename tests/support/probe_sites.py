"""Builds a catalogue whose site `lab`, on the node `a`, has an image for every probe."""

import yaml

from cotenant.common.paths import bundled_dir
from cotenant.config.catalogue import Catalogue
from cotenant.config.probe_templates import Probe

_BUNDLED = bundled_dir() / "include/templates"


def catalogue_with(folder, allowed=None, like="example", mode_options=None, **changes):
    """Write the site `lab` into `folder`, and return a catalogue that includes it.

    The site is a copy of the site `like`, with `allowed` as its probe settings. With
    `mode_options`, the catalogue also has a mode `ours` with those options.
    """
    images = {name: {"image": f"tools/{name}:1"} for name in Catalogue([_BUNDLED]).names(Probe)}
    site_keys = {"node": "a", "runtimes": images, "probes": allowed or {}}
    _copy(f"sites/{like}", folder / "sites/lab.yaml", site_keys | changes)
    if mode_options:
        _copy("modes/cpu_shared", folder / "modes/ours.yaml", {"options": mode_options})
    return Catalogue([_BUNDLED, folder])


def _copy(source, target, changes):
    target.parent.mkdir(exist_ok=True)
    template = yaml.safe_load((_BUNDLED / f"{source}.yaml").read_text())
    target.write_text(yaml.safe_dump(template | changes))
