"""Reading natural language: what a task asks for, and what an answer says was done."""
