"""The chat endpoint's tool loop, which sees the model's answer and so can withhold it. Start at `loop.py`."""
