"""Reading saved or reported conversations."""
