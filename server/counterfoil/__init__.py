"""Counterfoil's public Python surface. Whatever `__all__` does not list is internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from counterfoil.client import (
        ApprovalPending,
        CallFailed,
        CallInProgress,
        Client,
        GatewayError,
        MissingReceipt,
        OutcomeUnknown,
        PartlyDone,
        Run,
        Stalled,
        UnbackedClaim,
        UnexpectedCall,
        UngroundedArgument,
        VerdictError,
        WrongArguments,
    )
    from counterfoil.decorator import ToolError, tool
    from counterfoil.receipts.verify import ReceiptError, verify_receipt, verify_verdict
    from counterfoil.verdicts.judge import Verdict

__all__ = [
    "ApprovalPending",
    "CallFailed",
    "CallInProgress",
    "Client",
    "GatewayError",
    "MissingReceipt",
    "OutcomeUnknown",
    "PartlyDone",
    "ReceiptError",
    "Run",
    "Stalled",
    "ToolError",
    "UnbackedClaim",
    "UnexpectedCall",
    "UngroundedArgument",
    "Verdict",
    "VerdictError",
    "WrongArguments",
    "tool",
    "verify_receipt",
    "verify_verdict",
]

_MODULES = {
    **dict.fromkeys(__all__, "client"),
    **dict.fromkeys(("ToolError", "tool"), "decorator"),
    **dict.fromkeys(("ReceiptError", "verify_receipt", "verify_verdict"), "receipts.verify"),
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts quickly.
    if name in _MODULES:
        return getattr(import_module(f"counterfoil.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'counterfoil' has no attribute {name!r}")
