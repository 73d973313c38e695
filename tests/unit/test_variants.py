import pytest

from depinplace.protocol.errors import CannotCheck
from depinplace.targets.target import Request, name_of
from depinplace.targets.variants import expand


def test_a_command_and_a_script_get_the_arguments_added():
    commands = expand(Request(command=("sh", "run.sh"), also=("--mode 'a b'", "-x")))
    assert [request.command[2:] for request in commands] == [(), ("--mode", "a b"), ("-x",)]
    scripts = expand(Request(path="train.py", arguments=("--lr", "1"), also=("--joint",)))
    assert [name_of(request, ".") for request in scripts] == [
        "train.py -- --lr 1",
        "train.py -- --lr 1 --joint",
    ]


def test_an_entry_gets_further_flags():
    first, second = expand(Request(path="m.py", entry="M", init="dim=2", also=("--eval --input 2x3",)))
    assert (first.eval, first.inputs) == (None, None)
    assert (second.eval, second.inputs, second.init, second.input_grad) == (True, ("2x3",), "dim=2", None)
    assert name_of(first, ".") != name_of(second, ".")


@pytest.mark.parametrize(
    ("request_", "said"),
    [
        (Request(path="a.ipynb", also=("--x",)), "notebook takes no arguments"),
        (Request(path="m.py", entry="M", also=("--lr 1",)), "unrecognized arguments: --lr 1"),
        (Request(path="m.py", also=("'open",)), "No closing quotation"),
        (Request(path="m.py", also=(" ",)), "needs the arguments"),
    ],
)
def test_what_cannot_be_varied(request_, said):
    with pytest.raises(CannotCheck, match=said):
        expand(request_)
