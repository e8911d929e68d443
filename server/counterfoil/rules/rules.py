"""What a tool's rules say of a call. Within a layer the first rule that holds wins, and across layers the strictest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import Field, field_validator

from counterfoil.rules.conditions import ArgumentPath, Condition, Undecidable, compile_condition, value_at
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import Input

STEP = "rule"
"""The name of the step that a ruling adds to a trace."""

Then = Literal["allow", "approve", "deny"]
_STRICTNESS = ("allow", "approve", "deny")


class Rule(Input):
    when: str = Field(description="CEL over `arguments`, by the source's own names, `client`, `subject` and `tool`.")
    then: Then = Field(description="`allow` only ends its own list, and lifts no other guard.")
    reason: str | None = Field(default=None, max_length=500, description="For the caller and the approver.")

    @field_validator("when")
    @classmethod
    def _compile(cls, when: str) -> str:
        compile_condition(when)
        return when

    @property
    def condition(self) -> Condition:
        return compile_condition(self.when)


@dataclass(frozen=True)
class PlacedRule:
    """A rule, as one of a tool's layers has it."""

    rule: Rule
    layer: str
    """`decorator`, a table of the config such as `tools.git_*`, or `override`."""
    number: int
    """Its place in the layer's list, from 1."""
    undeclared: frozenset[ArgumentPath] = frozenset()
    """For a glob's rule: the arguments that it reads and this tool does not declare."""


@dataclass(frozen=True)
class Ruling:
    placed: PlacedRule
    fault: str | None = None
    """Why the rule could not be worked out, which denies the call."""

    @property
    def then(self) -> Then:
        return "deny" if self.fault else self.placed.rule.then

    def as_step(self) -> dict[str, str]:
        """For the trace. Steps are never masked, so it holds none of the call's values."""
        placed = self.placed
        step = {"layer": placed.layer, "number": str(placed.number), "when": placed.rule.when, "then": self.then}
        details = {"reason": placed.rule.reason, "fault": self.fault}
        return step | {name: text for name, text in details.items() if text}


def rules_for(rules: Sequence[PlacedRule], *, is_action: bool) -> list[PlacedRule]:
    """A look-up cannot be held, so for one the rules that would hold it do not count."""
    return [placed for placed in rules if is_action or placed.rule.then != "approve"]


def decide(rules: Sequence[PlacedRule], variables: JsonObject) -> Ruling | None:
    """None if no rule holds. `variables` has a value for each of the conditions' VARIABLES."""
    by_layer: dict[str, Ruling] = {}
    for placed in rules:
        if placed.layer in by_layer:
            continue
        ruling = _try_rule(placed, variables)
        if ruling:
            by_layer[placed.layer] = ruling
    return max(by_layer.values(), key=lambda ruling: _STRICTNESS.index(ruling.then), default=None)


def _try_rule(placed: PlacedRule, variables: JsonObject) -> Ruling | None:
    condition = placed.rule.condition
    absent = {path for path in condition.paths if value_at(variables["arguments"], path) is None}
    lacking = absent & placed.undeclared
    if lacking and len(lacking) == len(condition.paths) and not condition.reads_all_arguments:
        return None
    try:
        return Ruling(placed) if condition.holds(variables) else None
    except Undecidable as fault:
        # As for `arguments.branch == "main" || arguments.ref == "main"`, on a tool that has only one of them.
        if absent == lacking and any(fault.missing in path for path in lacking):
            return None
        return Ruling(placed, str(fault))
