from array import array

from tests.prefix.caches import BLOCK
from xferkit.prefix.keys import Medium, Prefixes, Prompt

TOKENS = list(range(3 * BLOCK + 1))


def shared_blocks(prompt, lookahead=0):
    """For each block, whether it has the name that it has in the plain prompt."""
    ends = range(BLOCK, 3 * BLOCK + 1, BLOCK)
    names = [
        Prefixes(one, "model", BLOCK, lookahead).names(ends) for one in (Prompt(TOKENS), prompt)
    ]
    return [ours == theirs for ours, theirs in zip(*names, strict=True)]


def test_a_name_covers_all_that_its_kv_depends_on():
    changed = Prompt([*TOKENS[: 2 * BLOCK], 7, *TOKENS[2 * BLOCK + 1 :]])
    assert shared_blocks(changed) == [True, True, False]
    assert shared_blocks(changed, lookahead=1) == [True, False, False]
    assert shared_blocks(Prompt(TOKENS, media=[Medium(BLOCK, 4, "red")])) == [True, False, False]
    assert shared_blocks(Prompt(TOKENS, salt="tenant")) == [False] * 3
    assert shared_blocks(Prompt(TOKENS, adapter="tuned")) == [False] * 3


def test_tokens_in_an_array_have_the_names_that_they_have_in_a_list():
    tokens = [0, 2**31 - 1, *TOKENS]
    listed, packed = (Prefixes(Prompt(one), "model", BLOCK) for one in (tokens, array("i", tokens)))
    ends = range(len(tokens) + 1)
    assert list(map(packed.digest, ends)) == list(map(listed.digest, ends))
