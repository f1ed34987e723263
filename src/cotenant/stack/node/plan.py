"""What was decided on the host, handed to the node's first process."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from cotenant.stack.private_files import write_private


@dataclass(frozen=True)
class Plan:
    port: int
    rootless: bool
    limits_gap: str | None
    in_systemd_scope: bool
    programs: dict[str, str]
    containerd_major: int
    allows_privileged: bool = False

    @property
    def enforces_limits(self) -> bool:
        return self.limits_gap is None

    def save(self, path: Path) -> None:
        write_private(path, json.dumps(asdict(self), indent=2))

    @classmethod
    def load(cls, path: Path) -> "Plan | None":
        try:
            return cls(**json.loads(path.read_text()))
        except (FileNotFoundError, ValueError, TypeError):
            return None
