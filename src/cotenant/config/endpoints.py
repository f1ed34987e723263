"""The address of a model server that already runs, and the endpoints that a site lists."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from cotenant.common.validation import Model

MAX_ENDPOINTS = 32
# These leave out braces, which AIPerf would expand in its configuration.
_HOST = re.compile(r"([\w.-]+|\[[0-9a-f:.]+\])(:\d+)?", re.ASCII | re.IGNORECASE)
_PATH = re.compile(r"[\w.~%:+=/-]{0,1000}", re.ASCII)


def checked_url(text: str) -> str:
    """Return a server's URL with its scheme and no final slash, or raise `ValueError`.

    No message repeats the text, which may hold a password.
    """
    text = text.strip()
    if re.search("[@?#]", text):
        raise ValueError(
            "a URL is stored, so it may hold no user, password or query; give a key apart from it"
        )
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        is_valid = url.port != 0 and _HOST.fullmatch(url.netloc) and _PATH.fullmatch(url.path)
    except ValueError:
        is_valid = False
    if not is_valid or url.scheme not in ("http", "https"):
        raise ValueError("expected a URL such as http://localhost:8000 or https://host/prefix/v1")
    return f"{url.scheme}://{url.netloc.lower()}{url.path.rstrip('/')}"


class Endpoint(Model):
    """A server that a site allows the DAG `measure_endpoints` to load."""

    url: Annotated[str, AfterValidator(checked_url)]
    # The Airflow connection whose password is the server's API key.
    conn_id: str | None = Field(default=None, pattern=r"^[\w.-]+$", max_length=200)
    # A hub id or a folder, for a server whose model's tokenizer is not found otherwise.
    tokenizer: str | None = Field(default=None, max_length=1024)


Endpoints = dict[
    Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.-]*$", max_length=50)],
    Annotated[Endpoint, BeforeValidator(lambda it: {"url": it} if isinstance(it, str) else it)],
]
