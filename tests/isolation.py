"""A place with no settings, for the tests of how settings are found."""

import pytest

from odin import config


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty working folder, with no variable, user file or update in force."""
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.delenv("ODIN", raising=False)
    monkeypatch.delenv("ODIN_CONFIG", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home" / ".config"))
    config.reset()
    yield folder
    config.reset()
