"""The stack's ports and generated credentials, kept in a file that only the owner can read."""

import base64
import json
import secrets
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from cotenant.common.errors import CotenantError
from cotenant.common.files import write_whole
from cotenant.common.paths import home_dir

SUPERUSER = "postgres"
AIRFLOW_ROLE = "airflow"
WAREHOUSE_ROLE = "cotenant"
ANALYST_ROLE = "analyst"
AIRFLOW_USER = "admin"
_ROLES = (SUPERUSER, AIRFLOW_ROLE, WAREHOUSE_ROLE, ANALYST_ROLE)


def _secret() -> str:
    return secrets.token_hex(16)


@dataclass
class StackState:
    """The ports, passwords and cluster choice of the embedded stack, as stored in stack.json."""

    postgres_port: int = 54329
    airflow_port: int = 8080
    # The template folders that Airflow was started with.
    template_folders: list[str] = field(default_factory=list)
    # The user's cluster, and whether `up` also starts the local node.
    kubeconfig: str | None = None
    kube_context: str | None = None
    local_node: bool = True
    database_passwords: dict[str, str] = field(
        default_factory=lambda: {role: _secret() for role in _ROLES}
    )
    airflow_password: str = field(default_factory=_secret)
    api_secret: str = field(default_factory=_secret)
    jwt_secret: str = field(default_factory=lambda: secrets.token_hex(64))
    fernet_key: str = field(
        default_factory=lambda: base64.urlsafe_b64encode(secrets.token_bytes(32)).decode()
    )

    @classmethod
    def load(cls) -> Self | None:
        """Read stack.json from COTENANT_HOME, or return None if the stack never started."""
        path = _state_file()
        try:
            return cls(**json.loads(path.read_text()))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, TypeError) as error:
            raise CotenantError(f"Cannot read {path}: {error}") from None

    def save(self) -> None:
        write_private(_state_file(), json.dumps(asdict(self), indent=2))

    @property
    def cluster_extra(self) -> dict[str, str] | None:
        """The `extra` field of Airflow's connection to the user's cluster, if there is one."""
        if not self.kubeconfig:
            return None
        context = {"cluster_context": self.kube_context} if self.kube_context else {}
        return {"kube_config_path": self.kubeconfig, **context}

    @property
    def airflow_url(self) -> str:
        return f"http://127.0.0.1:{self.airflow_port}"

    def database_url(self, role: str) -> str:
        """Return the URL with which a Postgres role logs in to its database.

        That is the database of the role's own name, except that `analyst` uses the warehouse.
        """
        database = WAREHOUSE_ROLE if role == ANALYST_ROLE else role
        password = self.database_passwords[role]
        return f"postgresql://{role}:{password}@127.0.0.1:{self.postgres_port}/{database}"


def write_private(path: Path, text: str) -> None:
    """Write a file that only its owner can read, whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, text, private=True)


def _state_file() -> Path:
    return home_dir() / "stack.json"
