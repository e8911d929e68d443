"""The OpenAI-compatible tool loop, which sees the model's answer and so can withhold it."""
