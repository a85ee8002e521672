"""Normalisation of language tags and names to the ISO 639 codes in the output."""

import re

# Whisper's languages, with the English names that Whisper-based servers return.
_NAMES = """
    af:afrikaans am:amharic ar:arabic as:assamese az:azerbaijani ba:bashkir be:belarusian
    bg:bulgarian bn:bengali bo:tibetan br:breton bs:bosnian ca:catalan cs:czech cy:welsh
    da:danish de:german el:greek en:english es:spanish et:estonian eu:basque fa:persian
    fi:finnish fo:faroese fr:french gl:galician gu:gujarati ha:hausa haw:hawaiian he:hebrew
    hi:hindi hr:croatian ht:haitian_creole hu:hungarian hy:armenian id:indonesian is:icelandic
    it:italian ja:japanese jv:javanese ka:georgian kk:kazakh km:khmer kn:kannada ko:korean
    la:latin lb:luxembourgish ln:lingala lo:lao lt:lithuanian lv:latvian mg:malagasy mi:maori
    mk:macedonian ml:malayalam mn:mongolian mr:marathi ms:malay mt:maltese my:myanmar ne:nepali
    nl:dutch nn:nynorsk no:norwegian oc:occitan pa:punjabi pl:polish ps:pashto pt:portuguese
    ro:romanian ru:russian sa:sanskrit sd:sindhi si:sinhala sk:slovak sl:slovenian sn:shona
    so:somali sq:albanian sr:serbian su:sundanese sv:swedish sw:swahili ta:tamil te:telugu
    tg:tajik th:thai tk:turkmen tl:tagalog tr:turkish tt:tatar uk:ukrainian ur:urdu uz:uzbek
    vi:vietnamese yi:yiddish yo:yoruba yue:cantonese zh:chinese
"""
_CODES = {name.replace("_", " "): code for code, name in re.findall(r"(\w+):(\w+)", _NAMES)}


def iso_code(tag: str) -> str:
    """Return the lower-case ISO 639 code in a tag such as `de`, `EN` or `pt-BR`."""
    if not (match := re.fullmatch(r"([A-Za-z]{2,3})(?:[-_]\w+)*", tag.strip())):
        raise ValueError(f"{tag[:40]!r} is not an ISO 639 language code, such as en or pt-BR")
    code = match[1].lower()
    # Whisper uses a non-standard code for Javanese.
    return "jv" if code == "jw" else code


def code_or_name(language: object) -> str:
    """Return the ISO 639 code for a tag, or for an English name such as `german`."""
    if not isinstance(language, str):
        raise ValueError("The language is not a string.")
    return _CODES.get(language.strip().lower()) or iso_code(language)
