"""Has pydantic build a validator when it is first used. The MCP SDK defines hundreds, and a gateway needs few."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import BaseModel, TypeAdapter


@contextmanager
def deferring_models() -> Iterator[None]:
    """For what is defined in the block. A Python source is imported later, so its own models are left alone."""
    BaseModel.model_config["defer_build"] = True
    # An adapter has no default config. This attribute is not public: should it go, a start only gets slower.
    usual_rule = getattr(TypeAdapter, "_defer_build", None)
    TypeAdapter._defer_build = True  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        del BaseModel.model_config["defer_build"]
        TypeAdapter._defer_build = usual_rule  # type: ignore[method-assign, assignment]
