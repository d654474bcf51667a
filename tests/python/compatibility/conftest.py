from pathlib import Path

import pytest

RELEASES = sorted(record.parent for record in Path(__file__).parent.glob("*/surface.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder that record.py wrote under a release."""
    return request.param
