"""The texts of the benchmarks: the entries of Debian's dict-gcide, queries drawn from them, and WordNet's glosses."""

import gzip
import itertools
import random
import re
import string
from pathlib import Path

DICTIONARY = Path("/usr/share/dictd")
WORDNET = Path("/usr/share/wordnet")  # Debian's wordnet-base
_DIGITS = {digit: value for value, digit in enumerate(string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/")}


def entries() -> list[str]:
    return [text for _, text in headwords_and_entries()]


def headwords_and_entries() -> list[tuple[list[str], str]]:
    """Each entry once, though the index lists it under all of its headwords."""
    text = gzip.decompress((DICTIONARY / "gcide.dict.dz").read_bytes())
    headwords: dict[tuple[int, int], list[str]] = {}
    for line in (DICTIONARY / "gcide.index").read_text(errors="replace").splitlines():
        word, start, length = line.split("\t")
        if not word.startswith("00-"):
            headwords.setdefault((_number(start), _number(length)), []).append(word)
    spans = sorted(headwords.items())
    return [(words, " ".join(text[start : start + length].decode(errors="replace").split())) for (start, length), words in spans]


def queries(texts: list[str], count: int, words: int = 4) -> list[str]:
    """Each takes its words from one entry, so they are as common as they are in the text."""
    rng = random.Random(0)
    found: list[str] = []
    while len(found) < count:
        candidates = re.findall(r"\b[a-z]{2,}\b", rng.choice(texts).lower())
        if len(candidates) >= words:
            found.append(" ".join(rng.sample(candidates, words)))
    return found


def phrases(texts: list[str], count: int, words: int) -> list[str]:
    """Words that stand side by side in one of the texts."""
    rng = random.Random(0)
    long_enough = (text for text in (rng.choice(texts).split() for _ in itertools.count()) if len(text) >= words)
    return [" ".join(text[(start := rng.randint(0, len(text) - words)) : start + words]) for text in itertools.islice(long_enough, count)]


def synsets() -> list[tuple[str, str]]:
    """Each of WordNet's lines that has a gloss: the fields before it, and the gloss."""
    lines = (line for part in ("noun", "verb", "adj", "adv") for line in (WORDNET / f"data.{part}").read_text().splitlines())
    return [(fields, gloss) for fields, bar, gloss in (line.partition(" | ") for line in lines) if bar]


def _number(digits: str) -> int:
    """The index counts in base 64."""
    return sum(_DIGITS[digit] * 64**place for place, digit in enumerate(reversed(digits)))
