"""Finds the programs and data that the tests need beyond Python, and fetches the missing ones.

    python tests/system_packages.py             # what `make setup` and `make test` run
    python tests/system_packages.py iproute2    # fetches it even though the machine has it

It downloads Debian's packages with apt-get and unpacks them under build/system, so it needs no
root and installs nothing on the machine. conftest.py puts the programs on the PATH.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / "build/system"
FASHION_MNIST = "usr/share/datasets/fashion-mnist"
# For each Debian package, the programs that tests call, or the folder that they read.
PACKAGES = {
    "iproute2": ["ip", "tc", "ss"],
    "util-linux": ["unshare", "nsenter"],
    "mount": ["mount"],
    "strace": ["strace"],
    "cmake": ["cmake"],
    "git": ["git"],
    "chromium": ["chromium", "chromedriver"],
    "dataset-fashion-mnist": [FASHION_MNIST],
}
# The driver works only with a browser of its own version, so the two are fetched together.
COMPANIONS = {"chromium": ["chromium-driver"]}
# Chromium's own folder comes first, as its script in usr/bin works only when it is installed.
PROGRAM_FOLDERS = ["usr/lib/chromium", "usr/bin", "usr/sbin", "bin", "sbin"]

APT_SETTINGS = """
Dir::State "{scratch}";
Dir::State::status "/var/lib/dpkg/status";
Dir::Cache "{scratch}";
Debug::NoLocking "true";
Acquire::Retries "3";
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
"""
WRAPPER = """#!/bin/sh
root="${{0%/*}}/../root"
export LD_LIBRARY_PATH="{libraries}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
[ -e /etc/fonts/fonts.conf ] || export FONTCONFIG_FILE="$root/fonts.conf"
exec "$root/{program}" "$@"
"""
# Chromium cannot lay out text without a font, and a bare machine has none.
FONT_SETTINGS = '<fontconfig><dir prefix="relative">usr/share/fonts</dir></fontconfig>\n'


def search_path():
    """Return the PATH with the fetched programs in front, and those meant for root at the end."""
    fetched = [str(folder) for name in PACKAGES if (folder := FOLDER / name / "bin").is_dir()]
    return os.pathsep.join([*fetched, os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])


def fashion_mnist():
    """Return the folder of the data set: the machine's own copy, or else the fetched one."""
    installed = Path("/", FASHION_MNIST)
    return (
        installed if installed.is_dir() else FOLDER / "dataset-fashion-mnist/root" / FASHION_MNIST
    )


def _is_present(need):
    if need == FASHION_MNIST:
        return fashion_mnist().is_dir()
    return shutil.which(need, path=search_path()) is not None


def missing():
    """Return the packages that are neither on the machine nor fetched."""
    return [name for name, needs in PACKAGES.items() if not all(map(_is_present, needs))]


def _run(*command):
    subprocess.run(command, check=True, timeout=1800, stdin=subprocess.DEVNULL)


def _write_wrappers(draft, programs):
    """Write a script for each program, which runs it with the libraries that came with it."""
    root = draft / "root"
    folders = sorted({library.parent.relative_to(root) for library in root.rglob("lib*.so*")})
    libraries = ":".join(f"$root/{folder}" for folder in folders or ["usr/lib"])
    (root / "fonts.conf").write_text(FONT_SETTINGS)
    (draft / "bin").mkdir()
    for name in programs:
        places = [f"{folder}/{name}" for folder in PROGRAM_FOLDERS]
        # A link may point outside the folder, to where the program would be installed.
        real = [
            each for each in places if (root / each).is_file() and not (root / each).is_symlink()
        ]
        (draft / "bin" / name).write_text(WRAPPER.format(libraries=libraries, program=real[0]))
        (draft / "bin" / name).chmod(0o755)


def _unpack(name, scratch, apt):
    """Download a package and the dependencies that the machine lacks, and unpack them."""
    options = ["--download-only", "--reinstall", "--no-install-recommends", "--yes"]
    _run(*apt, "install", *options, name, *COMPANIONS.get(name, []))
    draft = scratch / name
    draft.mkdir()
    for archive in sorted(scratch.glob("archives/*.deb")):
        _run("dpkg-deb", "--extract", archive, draft / "root")
        archive.unlink()
    _write_wrappers(draft, [need for need in PACKAGES[name] if need != FASHION_MNIST])
    # The folder gets its name only now, so an interrupted fetch never counts as done.
    if (FOLDER / name).exists():
        (FOLDER / name).rename(scratch / f"old-{name}")
    draft.rename(FOLDER / name)


def fetch(names):
    FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="unfinished-", dir=FOLDER) as temporary:
        scratch = Path(temporary)
        scratch.chmod(0o755)  # under root, apt downloads as a user of its own
        for folder in ("lists/partial", "archives/partial"):
            (scratch / folder).mkdir(parents=True)
        (scratch / "apt.conf").write_text(APT_SETTINGS.format(scratch=scratch))
        apt = ["apt-get", "-qq", "--config-file", scratch / "apt.conf"]
        _run(*apt, "update")
        for name in names:
            print(f"Fetching {name} into {FOLDER / name}", flush=True)
            _unpack(name, scratch, apt)


def advice(names):
    """Return what to install by hand in place of these packages."""
    lines = []
    for name in names:
        if PACKAGES[name] == [FASHION_MNIST]:
            lines.append(f"  {name}, or put Fashion-MNIST's four .gz files in {fashion_mnist()}")
        else:
            lines.append(f"  {name}, so that the PATH has {', '.join(PACKAGES[name])}")
    return "Install these with your system's package manager, and run it again:\n" + "\n".join(
        lines
    )


def main(asked):
    if unknown := [name for name in asked if name not in PACKAGES]:
        sys.exit(f"The tests do not use {unknown[0]}; name one of {', '.join(PACKAGES)}.")
    if not (names := asked or missing()):
        return
    if not (shutil.which("apt-get") and shutil.which("dpkg-deb")):
        sys.exit(f"This system has no apt-get to fetch what the tests need. {advice(names)}")
    try:
        fetch(names)
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(f"Cannot fetch what the tests need: {error}\n{advice(missing() or names)}")


if __name__ == "__main__":
    main(sys.argv[1:])
