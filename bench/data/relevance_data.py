"""Questions whose right answers come from the data: Debian's packages, and WordNet's glosses of GCIDE's words."""

import random
import re
import string
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from bench.data import text_data


@dataclass(frozen=True)
class Package:
    name: str
    summary: str


@dataclass(frozen=True)
class Question:
    query: str
    answers: frozenset[int]
    """Any of these rows is right. A row's id is its place in the data."""


def packages() -> list[Package]:
    listing = subprocess.run(["apt-cache", "dumpavail"], capture_output=True, encoding="utf-8", check=True).stdout
    found = dict(re.findall(r"^Package: (.+)\n(?:.+\n)*?Description(?:-en)?: (.+)$", listing, re.MULTILINE))
    if not found:
        raise SystemExit("apt knows no packages; run apt-get update")
    return [Package(name, summary) for name, summary in sorted(found.items())]


def exact_names(rows: Sequence[Package], count: int, rng: random.Random) -> list[Question]:
    return [Question(rows[row].name, frozenset([row])) for row in rng.sample(range(len(rows)), count)]


def mistyped_names(rows: Sequence[Package], count: int, rng: random.Random) -> list[Question]:
    """Names of one word, long enough for a typo even when they lose a letter."""
    eligible = [row for row, package in enumerate(rows) if re.fullmatch("[a-z]{6,}", package.name)]
    return [Question(with_typo(rows[row].name, rng), frozenset([row])) for row in rng.sample(eligible, count)]


def summary_words(rows: Sequence[Package], count: int, rng: random.Random) -> list[Question]:
    """Two to four words of a summary, in its order but not always side by side."""
    questions: list[Question] = []
    while len(questions) < count:
        row = rng.randrange(len(rows))
        words = re.findall(r"[^\W\d_]{3,}", rows[row].summary.lower())
        if len(words) >= 4:
            chosen = sorted(rng.sample(range(len(words)), rng.randint(2, 4)))
            questions.append(Question(" ".join(words[at] for at in chosen), frozenset([row])))
    return questions


def glosses(headwords: Sequence[Sequence[str]], count: int, rng: random.Random) -> list[Question]:
    """A definition from WordNet, without its examples. The entries of the words that it defines are right."""
    entries: dict[str, set[int]] = {}
    for row, words in enumerate(headwords):
        for word in words:
            entries.setdefault(word.lower(), set()).add(row)
    questions = []
    for synset, gloss in text_data.synsets():
        fields = synset.split()
        lemmas = [lemma.partition("(")[0].replace("_", " ").lower() for lemma in fields[4 : 4 + 2 * int(fields[3], 16) : 2]]
        answers = frozenset(row for lemma in lemmas for row in entries.get(lemma, ()))
        questions.append(Question(gloss.partition('"')[0].strip("; "), answers))
    return rng.sample([question for question in questions if question.answers and question.query], count)


def keystrokes(rows: Sequence[Package], count: int, rng: random.Random) -> list[str]:
    """Every beginning of what `count` people type: a name, a mistyped name or words of a summary, a third each."""
    questions = [question for kind in (exact_names, mistyped_names, summary_words) for question in kind(rows, count // 3, rng)]
    rng.shuffle(questions)
    return [question.query[:end] for question in questions for end in range(1, len(question.query) + 1)]


def with_typo(word: str, rng: random.Random) -> str:
    """A letter is added, lost, changed or swapped with the next, anywhere but at the start."""
    while True:
        at, letter = rng.randrange(1, len(word)), rng.choice(string.ascii_lowercase)
        head, tail = word[:at], word[at:]
        typo = head + rng.choice([letter + tail, tail[1:], letter + tail[1:], tail[1:2] + tail[0] + tail[2:]])
        if typo != word:
            return typo
