"""Text in HTTP headers."""


def header_text(value: str | None) -> str | None:
    """Servers read a header as Latin-1, and most clients write UTF-8. A name must be the same as in a JSON body."""
    try:
        return value and value.encode("latin-1").decode()
    except UnicodeError:
        return value
