"""The base of our own input models, and their errors in plain words."""

import ast
import inspect
import sys
from functools import cache
from itertools import pairwise
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from counterfoil.errors import Problem, suggest


def describe_fields(schema: dict[str, Any], model: type[BaseModel]) -> None:
    """Puts fields' docstrings into a JSON schema. Pydantic's own option reads them at import, which is slow."""
    for owner in model.__mro__:
        if owner.__module__.startswith("counterfoil"):
            for name, text in _field_docstrings(owner.__module__).get(owner.__name__, {}).items():
                schema["properties"].get(model.model_fields[name].alias or name, {}).setdefault("description", text)


@cache
def _field_docstrings(module: str) -> dict[str, dict[str, str]]:
    """By class and field."""
    found: dict[str, dict[str, str]] = {}
    for node in ast.parse(inspect.getsource(sys.modules[module])).body:
        for pair in pairwise(node.body) if isinstance(node, ast.ClassDef) else ():
            match node, *pair:
                case ast.ClassDef(name=owner), ast.AnnAssign(ast.Name(field)), ast.Expr(ast.Constant(str(text))):
                    found.setdefault(owner, {})[field] = inspect.cleandoc(text)
    return found


class Input(BaseModel):
    """Strict: a misspelt key or a quoted "false" must never pass for a setting."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, json_schema_extra=describe_fields, defer_build=True
    )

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
