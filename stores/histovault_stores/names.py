"""Any text as a file name that is safe on every file system, and back."""

from urllib.parse import quote, unquote

import xxhash

MAX_KEY_LETTERS = 180
CUT_MARK = "~~"


def key_of(name: str) -> str:
    """A file name for a slide or a set. No two names share one, even where case is ignored."""
    try:
        raw = name.encode(errors="surrogateescape")
    except UnicodeEncodeError:  # half of a character, which JSON can hold and no file name can
        raw = name.encode(errors="surrogatepass")
    key = quote(raw, safe="").replace("~", "%7E")
    if key.startswith("."):
        key = "%2E" + key[1:]
    if len(key) > MAX_KEY_LETTERS:
        return key[: MAX_KEY_LETTERS - 32] + CUT_MARK + xxhash.xxh3_128_hexdigest(raw)
    if any("A" <= letter <= "Z" for letter in name):
        return f"{key}~{xxhash.xxh32_hexdigest(raw)}"
    return key


def name_of(key: str) -> str:
    """The name that a key stands for. Of a key with `CUT_MARK`, only the start of the name."""
    return unquote(key.partition("~")[0], errors="surrogateescape")
