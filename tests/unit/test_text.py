"""Changes of several edits, made together."""

import libcst as cst

from depinplace_codemods.facts.places import Unit
from depinplace_codemods.source.spelling import Source
from depinplace_codemods.source.text import Edited


def with_arguments(text, *arguments):
    source = Source(Unit("/project/train.py"), text)
    (call,) = source.find(source.module, cst.Call)
    return Edited(text, [source.add_argument(call, argument) for argument in arguments]).text


def test_two_edits_may_each_give_one_call_an_argument():
    assert with_arguments("loss.backward()\n", "a=1", "b=2") == "loss.backward(a=1, b=2)\n"
    assert with_arguments("loss.backward(g)\n", "a=1", "b=2") == "loss.backward(g, a=1, b=2)\n"


def test_the_same_argument_is_given_once():
    assert with_arguments("loss.backward()\n", "a=1", "a=1") == "loss.backward(a=1)\n"
