"""The judge: does an answer's every claim have a call behind it? Nothing here does I/O."""
