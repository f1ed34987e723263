"""Parses the name of a model that is no workload: a hub id, a hub URL or the path of a folder."""

import os
import posixpath
import re
from typing import NamedTuple
from urllib.parse import unquote

from cotenant.common.errors import InputError

_PART = r"\w(?:[\w.-]{0,94}\w)?"
_HUB_ID = re.compile(rf"(?P<id>{_PART}/{_PART})(?:@(?P<revision>\w[\w./-]{{0,99}}))?", re.ASCII)
_URL = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/|hf://", re.IGNORECASE)
_PAGE = re.compile(r"(?:tree|blob|resolve|commit)/(refs/pr/\d+|[^/]+)")
_NOT_MODELS = ("datasets", "spaces", "collections", "papers", "docs", "blog")
_LONGEST_NAME = 300


class ModelName(NamedTuple):
    """A hub id with the revision that was asked for, or the absolute path of a folder."""

    location: str
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.location}@{self.revision}" if self.revision else self.location

    @property
    def is_folder(self) -> bool:
        return self.location.startswith("/")


def hub_endpoint() -> str:
    """Return the hub's address, which HF_ENDPOINT changes as it does for the hub's own client."""
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def parse_model_name(value: object) -> ModelName | None:
    """Return the hub id or folder that `value` names, or None if it can only be a workload's name.

    No file is read and no request is sent.
    """
    text = str(value).strip()
    if "/" not in text:
        return None
    if len(text) > _LONGEST_NAME:
        raise InputError(f"model: its name is longer than the limit of {_LONGEST_NAME} characters")
    if text.startswith("/"):
        if re.search(r"[,{}\x00-\x1f]", text):
            raise InputError(
                f"model: the path {text!r} holds a comma, a brace or a control character"
            )
        return ModelName(posixpath.normpath("/" + text.lstrip("/")))
    found = _HUB_ID.fullmatch(_without_url(text).removesuffix("/"))
    if not found or ".." in found[0] or "--" in found["id"]:
        # A URL may hold a login, which is kept out of the message.
        shown = re.sub(r"(?<=://)[^/]*@|\?.*", "", text)
        raise InputError(
            f"model: {shown!r:.100} is not a hub id (org/name or org/name@revision), a model's "
            "page on the hub, or the absolute path of a folder"
        )
    return ModelName(found["id"], found["revision"])


def _without_url(text: str) -> str:
    """Return the hub id and revision in the URL of a model's page. Other text is unchanged."""
    start = _URL.match(text) or re.match(re.escape(f"{hub_endpoint()}/"), text)
    if not start:
        return text
    parts = re.split("[?#]", text[start.end() :])[0].strip("/").split("/", 2)
    if parts[0] in _NOT_MODELS:
        return text
    page = _PAGE.match(parts[2]) if parts[2:] else None
    return "/".join(parts[:2]) + (f"@{unquote(page[1])}" if page else "")
