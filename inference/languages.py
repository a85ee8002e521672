"""Language codes as the output spells them."""

import re


def iso_code(tag: str) -> str:
    """The lower-case ISO 639 code in a tag such as `de`, `EN` or `pt-BR`."""
    if not (match := re.fullmatch(r"([A-Za-z]{2,3})(?:[-_]\w+)*", tag.strip())):
        raise ValueError(f"{tag[:40]!r} is not an ISO 639 language code, such as en or pt-BR")
    code = match[1].lower()
    # Whisper spells Javanese its own way.
    return "jv" if code == "jw" else code
