"""Drafts policies from tools' paths, names and schemas, for `init`, `doctor` and the console.

A wrong draft refuses honest calls, or reports real effects as unknown. So where a rule is in doubt it drafts nothing,
and says why.
"""
