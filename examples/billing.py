"""Python functions as tools. The invoices live in memory."""

import counterfoil

INVOICES = {"INV-1": "open", "INV-2": "paid"}


@counterfoil.tool(require_receipt=False)
def list_invoices() -> dict:
    """List the invoices."""
    return {"invoices": [{"id": invoice_id, "state": state} for invoice_id, state in INVOICES.items()]}


@counterfoil.tool(require_receipt=True)
async def void_invoice(invoice_id: str) -> dict:
    """Void an open invoice."""
    if INVOICES.get(invoice_id) != "open":
        raise counterfoil.ToolError(f"There is no open invoice {invoice_id}.")
    INVOICES[invoice_id] = "void"
    return {"id": invoice_id, "state": "void"}
