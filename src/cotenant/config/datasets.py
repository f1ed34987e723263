"""A service's own prompts: the name of a file of them, or a distribution of their lengths."""

from typing import Annotated, Any

from pydantic import BeforeValidator

# The name of a file in a templates folder's `datasets/`, or a distribution. Empty means neither.
Dataset = Annotated[str | dict[str, Any], BeforeValidator(lambda value: value or "")]
