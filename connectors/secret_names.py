"""Decides whether a name reads as that of a secret, in any spelling."""

import re

_WORD = re.compile(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+")

# A key or a pass is a secret only after one of these, since most are like `sort_key`.
_PURPOSES = (
    "access|account|admin|api|app|application|auth|bearer|bot|client|consumer|db|decryption|deploy|"
    "developer|encryption|hmac|jwt|licen[cs]e|master|oauth|priv|private|refresh|sas|secret|security|"
    "service|session|shared|signing|smtp|ssh|storage|subscription|webhook"
)
_SERVICES = (
    "anthropic|assemblyai|aws|azure|claude|cohere|deepgram|elevenlabs|gcp|gemini|gh|github|gitlab|"
    "google|groq|hf|hub|huggingface|mistral|mysql|ngc|nvidia|openai|pinecone|"
    "postgres|redis|replicate|slack|stripe|wandb"
)
# A token is a secret unless it follows one of these, since most are like `github_token`.
_OF_A_VOCABULARY = (
    "audio|blank|bos|boundary|class|cls|continuation|delimiter|end|eod|eoi|eos|eot|first|image|"
    "lang|language|last|mask|max|min|n|newline|next|num|oov|pad|padding|per|placeholder|prefix|sep|"
    "separator|silence|sos|sot|space|speaker|special|split|start|stop|suffix|target|task|text|"
    "unk|unknown|video|word"
)
# The name of a setting that only says where a secret is, or how it is used, ends in one of these.
_ABOUT_A_SECRET = (
    "arn|bucket|col|column|count|dir|endpoint|env|field|file|filename|folder|label|len|length|limit|"
    "method|mode|name|path|pattern|prefix|regex|scheme|timeout|ttl|type|uri|url|var|variable"
)

_SECRET = re.compile(
    r"\w*(password|passwd|passphrase)s?\b"
    r"|\b(\w*secrets?|\w*credentials?|creds|pwd|authorization|bearer|jwt)\b"
    rf"|\b\w*api ?keys?\b|\b({_PURPOSES}|{_SERVICES})+ ?(keys?|tokens?|pass|pw|pat)\b"
    r"|\b(connection|conn) ?(string|str)\b"
    r"|\b(auth|auth headers?|cookies?|dsn|sas)$|^(headers|pass)$"
    rf"|\b(token|key) ({_SERVICES})$|^token (value|string|dev|prod|production|staging|test)$"
)
_TOKEN = re.compile(r"token$")
_NO_SECRET = re.compile(rf"\b({_OF_A_VOCABULARY}) ?token$| ({_ABOUT_A_SECRET})$|\btokens? ids?$")


def reads_as_secret(name: str) -> bool:
    """True for `github_token` and `X-Api-Key`, and false for `eos_token` and `sort_key`."""
    words = " ".join(_WORD.findall(name)).lower()
    # Capitals can fall anywhere, as in `PassWord` and `APIkey`.
    spellings = words, " ".join(re.findall("[a-z]+", name.lower()))
    if _NO_SECRET.search(words):
        return False
    return any(_SECRET.search(one) or _TOKEN.search(one) for one in spellings)
