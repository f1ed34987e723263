"""Names a mode's MIG layout for the site and for the MIG manager. It reaches no cluster."""

from collections import Counter

from cotenant.config.site import Site
from cotenant.config.templates import NodeTarget


def layout_key(target: NodeTarget) -> str:
    """Return the layout's key under `mig_layouts` in a site, such as 3g.20gb+2g.10gb."""
    return "+".join(sorted(target.mig_profiles, reverse=True))


def layout_name(target: NodeTarget, site: Site) -> str | None:
    """Return the MIG manager's name for the layout: the site's, or a built-in one, or None."""
    built_in = f"all-{target.mig_profiles[0]}" if len(set(target.mig_profiles)) == 1 else None
    return site.mig_layouts.get(layout_key(target), built_in)


def layout_to_add(target: NodeTarget, site: Site) -> str | None:
    """Return what to add so that the MIG manager can make a mode's layout, or None if it can."""
    if not target.mig_profiles or layout_name(target, site):
        return None
    counts = Counter(sorted(target.mig_profiles, reverse=True))
    name = "-".join(f"{count}x{profile}" for profile, count in counts.items())
    devices = ", ".join(f"{profile}: {count}" for profile, count in counts.items())
    layout = layout_key(target)
    return (
        f"it needs the MIG layout {layout} on each GPU: add `{name}: [{{devices: all, "
        f"mig-enabled: true, mig-devices: {{{devices}}}}}]` under `mig-configs` in the MIG "
        f"manager's ConfigMap, and `mig_layouts: {{{layout}: {name}}}` to the site"
    )
