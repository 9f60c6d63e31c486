"""A quick run of the generator of random programs."""

import programs
import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(28))
def test_a_correct_program_gets_no_finding_and_the_same_bits(seed):
    assert programs.check(seed) is None


@pytest.mark.parametrize("seed", range(28))
def test_a_planted_fault_is_found(seed):
    assert programs.check(seed, programs.fault_for(seed)) is None
