"""Installers are taken out of a shell line, and nothing else is."""

from types import SimpleNamespace

import pytest

from depinplace.runtime.programs.jupyter.installers import Installers


def cleaned(script):
    skipped = []
    result = Installers(SimpleNamespace(here=lambda text, reason: skipped.append(text))).removed_from(script)
    return " ".join(result.split()), len(skipped)


@pytest.mark.parametrize(
    "command",
    [
        "pip -q install torch==1.4 > /dev/null 2>&1",
        "'/my env/bin/python' -m pip install \"a; python_version<'4'\"",
        "sudo apt-get -y install ffmpeg",
        "uv pip install x",
        "pip3.10 uninstall -y x",
        "conda env update -f environment.yml",
        "python setup.py develop",
        "pip \\\n install x",
        "bash -c 'cd x && pip install .'",
    ],
)
def test_an_installer_is_replaced(command):
    assert cleaned(command) == ("cd .", 1)


def test_the_rest_of_the_line_stays():
    assert cleaned("git clone x && (cd x && pip install -e .)") == ("git clone x && (cd x && cd . )", 1)
    assert cleaned("if true; then pip install x; fi") == ("if true; then cd . ; fi", 1)


@pytest.mark.parametrize(
    "command", ["pip list | grep install", "python pipeline.py update", "ls; echo 'a;b'"]
)
def test_other_commands_stay(command):
    assert cleaned(command) == (command, 0)
