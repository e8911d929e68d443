"""Counterfoil's public Python surface. Whatever `__all__` does not list is internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from counterfoil.marking import ToolError, tool
    from counterfoil.receipts.verify import ReceiptError, verify_receipt

__all__ = ["ReceiptError", "ToolError", "tool", "verify_receipt"]

_MODULES = {
    "ReceiptError": "receipts.verify",
    "ToolError": "marking",
    "tool": "marking",
    "verify_receipt": "receipts.verify",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts quickly.
    if name in _MODULES:
        return getattr(import_module(f"counterfoil.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'counterfoil' has no attribute {name!r}")
