from hypothesis import given
from hypothesis import strategies as st

from xferkit import Region
from xferkit.runtime.pool import Pool

PAGE = 4096


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5 * PAGE))))
def test_slots_never_overlap_and_the_whole_pool_comes_back(steps):
    pool, held = Pool(Region(bytearray(16 * PAGE))), []
    for take, number in steps:
        if take and (slot := pool.try_take(number)):
            assert slot.offset + slot.nbytes <= pool.capacity
            for other in held:
                low, high = sorted((slot, other), key=lambda one: one.offset)
                assert low.offset + max(low.nbytes, 1) <= high.offset
            held.append(slot)
        elif held:
            pool.give(held.pop(number % len(held)))
    for slot in held:
        pool.give(slot)
    assert pool.try_take(pool.capacity)
