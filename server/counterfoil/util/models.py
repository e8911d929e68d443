"""The base of our own input models, and their errors in plain words."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from counterfoil.errors import Problem, suggest


class Input(BaseModel):
    """Strict: a misspelt key or a quoted "false" must never pass for a setting."""

    # A field that the OpenAPI document shows is described with `Field(description=...)`. Pydantic's
    # `use_attribute_docstrings` parses each model's source at import, which added 5% to the start-up time.
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, data: Any) -> Any:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in data if isinstance(data, dict) else ():
            if key not in known:
                raise ValueError(f"unknown key {ascii(key)[:100]}.{suggest(str(key), known, or_list=True)}")
        return data

    @classmethod
    def parse(cls, data: Any, code: str, *, strict: bool = True) -> Self:
        try:
            return cls.model_validate(data, strict=strict)
        except ValidationError as error:
            raise Problem(code, explain(error)) from None


def explain(error: ValidationError) -> str:
    """The first fault and where it is. The value is left out, since it may be a secret."""
    first = error.errors(include_input=False)[0]
    what = first["msg"].removeprefix("Value error, ").split(" or instance of ")[0]
    where = ".".join(str(part) for part in first["loc"])
    sentence = what if what.endswith((".", "?")) else f"{what}."
    return f"{where}: {sentence}" if where else sentence
