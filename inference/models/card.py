"""What a model's card, its README.md, says of it."""

from contextlib import suppress

import yaml

from shardwork.inference.languages import iso_code
from shardwork.inference.models.files import ModelFiles


def card_languages(files: ModelFiles) -> list[str]:
    """The ISO 639 codes that its front matter lists. None if it also lists anything else."""
    with suppress(ValueError, yaml.YAMLError):
        opening, front_matter, _ = files.card().decode("utf-8-sig").split("---", 2)
        # The base loader leaves the code for Norwegian a string.
        about = yaml.load(front_matter, yaml.BaseLoader)
        if isinstance(about, dict) and not opening.strip():
            listed = about.get("language", [])
            return [iso_code(str(one)) for one in ([listed] if isinstance(listed, str) else listed)]
    return []
