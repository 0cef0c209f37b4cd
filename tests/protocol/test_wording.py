import pytest

from jetfleet_protocol.wording import rounded


@pytest.mark.parametrize(
    ("value", "digits", "text"),
    [
        (0.4567, 3, "0.457"),
        (94.84, 3, "94.8"),
        (99.97, 3, "100"),
        (999.7, 3, "1,000"),
        (4741.2, 3, "4,741"),
        (3.14, 2, "3.1"),
        (99.6, 2, "100"),
        (240, 2, "240"),
    ],
)
def test_a_large_number_is_written_without_an_exponent(value, digits, text):
    assert rounded(value, digits) == text
