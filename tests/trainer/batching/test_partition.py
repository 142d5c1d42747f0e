import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.batching.partition import split_under_cap

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
lengths = st.lists(st.integers(0, 100), max_size=40)


def loads(weights, parts):
    assert sorted(index for part in parts for index in part) == list(range(len(weights)))
    return [sum(weights[index] for index in part) for part in parts]


@seeded
@given(lengths, st.integers(1, 12))
def test_under_a_loose_cap_parts_differ_by_no_more_than_one_item(weights, count):
    found = loads(weights, split_under_cap(weights, 10**6, at_least=count))
    assert len(found) == count
    assert max(found) - min(found) <= max(weights, default=0)


@seeded
@given(lengths, st.integers(100, 400), st.integers(0, 5))
def test_the_cap_is_strict_and_a_larger_count_is_met_exactly(weights, cap, extra):
    natural = loads(weights, split_under_cap(weights, cap))
    agreed = loads(weights, split_under_cap(weights, cap, at_least=len(natural) + extra))
    assert max(natural + agreed) <= cap
    assert len(agreed) == len(natural) + extra
    assert len(natural) == 1 or sum(sorted(natural)[:2]) > cap  # no two could be merged


def test_a_tight_packing_is_found_where_greedy_spreading_misses_it():
    weights = [5, 5, 4, 4, 3, 3, 3]
    assert loads(weights, split_under_cap(weights, 9)) == [9, 9, 9]


def test_an_item_over_the_cap_is_an_error():
    with pytest.raises(ValueError, match="11 tokens"):
        split_under_cap([3, 11], 10)
