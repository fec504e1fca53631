"""Many paths and globs at once mean what each means alone."""

import itertools
import random
import re

import pytest

from portackpt._file import paths
from portackpt._file.sieve import Sieve

BOUNDARY = "[/.]"
# The manual's language, as regular expressions.
TOKENS = {"a": "a", "b": "b", "1": "1", "/": BOUNDARY, ".": BOUNDARY}
TOKENS |= {"?": "[^/]", "[ab]": "[ab]", "[!a]": "[^/a]", "*a": "[^/]*a", "**/b": "(.*[/.])?b"}


@pytest.mark.parametrize("count", [1, 400])
def test_each_entry_matches_what_its_regular_expression_does(count):
    generator, meanings = random.Random(count), {}
    while len(meanings) < 400:
        tokens = generator.choices(list(TOKENS), k=generator.randint(1, 5))
        if "/" not in (tokens[0], tokens[-1]):
            meanings["".join(tokens)] = re.compile("".join(map(TOKENS.get, tokens)) + "([/.]|$)")
    known = ["".join(generator.choices("ab1/.", k=generator.randint(1, 7))) for _ in range(150)]
    for start in range(0, len(meanings), count):
        entries = list(meanings)[start : start + count]
        expected = {
            each: [path for path in known if meanings[each].match(path)] for each in entries
        }
        patterns = paths.Patterns("select", entries)
        assert set(filter(patterns.matches, known)) == set(itertools.chain(*expected.values()))
        assert patterns.matched([]) == {each for each in entries if expected[each]}
        found = paths.parts_of(entries, known)
        assert {each: [path for _, path in found[each]] for each in entries} == expected


def test_the_sieve_leaves_only_the_patterns_that_have_their_pieces_in_the_text():
    sieve = Sieve()
    for number in range(1000):
        sieve.add(f"layer{number}/*", [f"layer{number}/"])
        sieve.add(f"*/expert{number}/", ["", f"/expert{number}/"])
        sieve.add(f"layer7/*{number}/*/bias", ["layer7/", f"{number}/", "/bias"])
    assert sorted(sieve.candidates("layer7/expert12/")) == ["*/expert12/", "layer7/*"]
