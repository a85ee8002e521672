"""Formatting of text for storage and display."""


def storable(text: str) -> str:
    """Escape lone surrogates, which a file name or JSON can hold, but Parquet's UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as `1 file` or `1,200 files`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def abbreviated_list(names: list[str], shown: int = 5) -> str:
    """The first few names, and how many more there are."""
    text = ", ".join(names[:shown])
    return text if len(names) <= shown else f"{text} and {len(names) - shown:,} more"


def money(amount: float) -> str:
    return format(amount, ",.2f" if amount >= 0.1 else ".2g")
