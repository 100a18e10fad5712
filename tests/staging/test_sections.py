"""A table from a disk or a peer is used only if it stays within its piece."""

import random
import struct

import pytest

from xferkit.staging.sections import SECTION_BYTES, Sections, packed_lengths

NBYTES = 2 * SECTION_BYTES + 1024


def table(*ends):
    return Sections(struct.pack("<16I128x", *ends, *[ends[-1]] * (16 - len(ends))))


def test_a_sound_table_fits_only_pieces_with_that_many_sections():
    sound = table(256, 1024, 4096)
    assert sound.fits(NBYTES) and sound.nbytes == 4096
    assert not any(map(sound.fits, [0, 2 * SECTION_BYTES, 4 * SECTION_BYTES, 1 << 40]))
    assert not Sections(sound[:-1]).fits(NBYTES)


@pytest.mark.parametrize(
    "ends",
    [
        (0, 256, 512),
        (256, 256, 512),
        (512, 256, 768),
        (256, 513, 768),
        (256, 512, NBYTES),
        (256, 512, 768, 1024),
        (256, 512, 768, 256, 768),
    ],
)
def test_one_malformed_table_among_many_is_found(ends):
    tables = [table(256, 512, 256 * n) for n in range(3, 9)]
    assert packed_lengths(tables, NBYTES) == [256 * n for n in range(3, 9)]
    tables.insert(random.Random(str(ends)).randrange(7), table(*ends))
    assert packed_lengths(tables, NBYTES) is None


def test_padding_lengthens_only_the_last_section():
    assert table(256, 1024, 4352).padded() == table(256, 1024, 8192)
    assert table(*range(256, 4097, 256)).padded() == table(*range(256, 4097, 256))
