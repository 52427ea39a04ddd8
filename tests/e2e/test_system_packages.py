"""Fetching the programs and data that the other tests need."""

import shutil
import subprocess

import pytest
import system_packages


@pytest.fixture
def needs_hello(tmp_path, monkeypatch):
    """Makes the tests need a package that no machine has, and keeps fetches out of build/."""
    monkeypatch.setattr(system_packages, "FOLDER", tmp_path / "system")
    monkeypatch.setattr(system_packages, "PACKAGES", {"gradwire-hello": ["gradwire-hello"]})


def test_everything_is_there():
    assert system_packages.missing() == [], "run `make setup`"


def test_without_apt_it_says_what_to_install(needs_hello, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match=r"(?s)no apt-get.*so that the PATH has gradwire-hello"):
        system_packages.main([])


def _program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def test_a_failed_fetch_leaves_nothing_and_a_finished_one_is_not_repeated(
    needs_hello, tmp_path, monkeypatch
):
    """Scripts stand in for apt's tools, so that this needs no network and can fail on purpose."""
    _program(tmp_path / "package/usr/sbin/gradwire-hello", 'echo "hello $1"')
    download = f'echo >>{tmp_path}/calls; touch "${{3%/*}}/archives/hello.deb"'
    unpack = f'cp -r {tmp_path}/package "$3"'
    _program(tmp_path / "bin/apt-get", download)
    _program(tmp_path / "bin/dpkg-deb", f"{unpack}; exit 2")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    with pytest.raises(SystemExit, match="Cannot fetch"):
        system_packages.main([])
    assert [*system_packages.FOLDER.iterdir()] == []

    _program(tmp_path / "bin/dpkg-deb", unpack)
    system_packages.main([])
    (tmp_path / "calls").unlink()
    system_packages.main([])
    assert not (tmp_path / "calls").exists()
    program = shutil.which("gradwire-hello", path=system_packages.search_path())
    assert subprocess.check_output([program, "you"], timeout=30) == b"hello you\n"
