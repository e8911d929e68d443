"""Denies a call, or holds it for approval, as its policy's `rules` say."""

from counterfoil.calls.admission.check import Candidate, Check
from counterfoil.calls.call import Kind, PreparedCall
from counterfoil.errors import Refusal
from counterfoil.rules.rules import STEP, Ruling, decide, rules_for
from counterfoil.util.paths import format_path


def applies_to(prepared: PreparedCall) -> bool:
    # An approved call is checked again, since a rule that denies it may have been added while it waited.
    return bool(prepared.tool.rules) and prepared.kind is not Kind.READ_BACK


def check_rules(candidate: Candidate) -> Refusal | None:
    prepared = candidate.prepared
    call = candidate.call
    rules = rules_for(prepared.tool.rules, is_action=call.action)
    variables = {"arguments": prepared.arguments, "client": call.client, "subject": call.subject, "tool": call.tool}
    ruling = decide(rules, variables)
    if not ruling or (prepared.kind is Kind.APPROVED and ruling.then != "deny"):
        return None

    is_watched = prepared.tool.policy.watch
    if ruling.then == "deny" and not is_watched:
        return _denial(prepared, ruling)
    call.add_step(STEP, **ruling.as_step())
    if ruling.then == "allow":
        return None
    if is_watched:
        call.add_step("watch", code="denied_by_rule" if ruling.then == "deny" else "approval_pending")
    else:
        candidate.needs_approval = True
    return None


def _denial(prepared: PreparedCall, ruling: Ruling) -> Refusal:
    tool = prepared.tool
    reason = ruling.placed.rule.reason
    if ruling.fault:
        names = [tool.advertised_path(format_path(path)) for path in ruling.placed.rule.condition.paths]
        advice = f"Give {', '.join(names)} and call again, or tell the user." if names else "Tell the user."
        message = f"A rule for {tool.name} could not be checked: {ruling.fault}. Nothing was sent. {advice}"
    else:
        message = f"A rule forbids this call to {tool.name}. Nothing was sent. Tell the user, and do not work round it."
    if reason:
        message += f" The rule says: {reason}"
    refusal = Refusal("denied_by_rule", message)
    refusal.step = {"step": STEP, **ruling.as_step()}
    return refusal


CHECK = Check(applies_to, check_rules)
