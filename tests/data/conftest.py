"""A fixture that runs each file-reading test both in memory and streamed."""

import pytest

from formulareg.data import loading


@pytest.fixture(params=["in_memory", "streamed"])
def write(request, tmp_path, monkeypatch):
    """Return a function that writes text or bytes to a temporary file and returns its path."""
    if request.param == "streamed":
        monkeypatch.setattr(loading, "MAX_IN_MEMORY_BYTES", 0)

    def write_file(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_file
