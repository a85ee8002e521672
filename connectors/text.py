"""Text as it is stored and shown."""


def storable(text: str) -> str:
    """Parquet holds only UTF-8, but a file name or a JSON escape can be half a character."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
