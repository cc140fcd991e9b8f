import pytest

from tests.native.signatures import PINS


@pytest.mark.parametrize("pin", PINS, ids=lambda path: path.stem)
def test_names_and_signatures_are_as_pinned(pin, request):
    if pin.stem == "custom_ops":
        request.getfixturevalue("native")
    advice = "a released line must stay; after an addition, run `python -m tests.native.signatures`"
    assert PINS[pin]() == pin.read_text().splitlines(), advice
