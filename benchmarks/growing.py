"""Faulty projects of any size, for the speed benchmark. Each grows in one way, and starts at train.py."""

Files = dict[str, str]

_START = "import torch\nw = torch.randn(8, 8, requires_grad=True)\n"
_FAULT = "    h{0} = x.tanh()\n    h{0} += 1\n    x = h{0} - 0.9\n"
_END = "    return x\nf(w * 1).sum().backward()\n"
_IDLE = "def unused_{0}(a, b):\n    c = a * {0} + b\n    c += 1\n    return c.sum(), [a, b]\n\n"
# It writes its argument, so the repair has to read every caller.
_SHIFT = "def shift(x):\n    x += 1\n    return x\n"
_CALLS_SHIFT = f"{_START}from ops import shift\nshift(w.exp()).sum().backward()\n"
_CALLER = "def caller_{0}(a):\n    return shift(a.exp()) * {0}\n\n"


def _repeated(template: str, count: int) -> str:
    return "".join(map(template.format, range(count)))


def steps(count: int) -> Files:
    loop = f"for _ in range({count}):\n    y = w.exp()\n    y += 1\n    y.sum().backward()\n"
    return {"train.py": _START + loop}


def recurrence(length: int) -> Files:
    loop = f"for t in range(1, {length}):\n    h[t] = (h[t - 1] @ w + 1).tanh()\n"
    return {"train.py": f"{_START}h = torch.zeros({length}, 8)\n{loop}h.sum().backward()\n"}


def faults(count: int) -> Files:
    return {"train.py": f"{_START}def f(x):\n{_repeated(_FAULT, count)}{_END}"}


def functions_in_file(count: int) -> Files:
    return {"train.py": f"{_START}{_repeated(_IDLE, count)}def f(x):\n{_FAULT.format(0)}{_END}"}


def callers(count: int) -> Files:
    others = "from ops import shift\n" + _repeated(_CALLER, count)
    return {"train.py": _CALLS_SHIFT, "ops.py": _SHIFT, "others.py": others}


def files(count: int) -> Files:
    project = {"train.py": _CALLS_SHIFT, "ops.py": _SHIFT}
    for number in range(count):
        project[f"module_{number}.py"] = (
            "from ops import shift\n" + _CALLER.format(number) + _repeated(_IDLE, 5)
        )
    return project


SMALL_SIZES = {steps: 100, recurrence: 300, faults: 30, functions_in_file: 200, callers: 100, files: 30}
