"""A model whose `forward` is a random run of views, writes and savers, and scripts that use it in other ways.

Every tensor has the shape 4x4, so any statement can follow any other.
"""

import textwrap
from dataclasses import dataclass

from generator.program import OtherPath, Program, fill, lay_out, mentions, parts_used_by, with_imports

# In a statement, `a` and `b` are earlier tensors, and `new` is a fresh name.
SAVERS = (
    "{new} = {a}.tanh()",
    "{new} = torch.sigmoid({a})",
    "{new} = {a}.sin()",
    "{new} = {a} * {b}",
    "{new} = {a} @ {b} / 4",
    "{new} = F.relu({a})",
    "{new} = {a}.softmax(1)",
    "{new} = {a} / (2 + {b}.abs())",
    "{new} = {a} + {b}",
    "{new} = {a} * 0.5",
    "{new} = self.layer({a})",
    "{new} = self.layer({a}).tanh()",
    "{new} = {a}.clone()",
    "{new} = {a}[0] * {b}",
    "{new} = torch.where({a} > 0, {a}, {b})",
    "{new} = {a} * {a}.norm().clamp(max=1)",
)
VIEWS = (
    "{new} = {a}",
    "{new} = {a}.t()",
    "{new} = {a}[:]",
    "{new} = {a}.view_as({a})",
    "{new} = {a}[None][0]",
    "{new} = {a}.t().contiguous()",
    "{new} = {a}.tanh().reshape(4, 4)",
    "{new} = Pair({a}.tanh(), {b}).first",
    "{new} = Pair({a}.tanh(), {b}).second",
)
WRITES = (
    "{a} += {b}",
    "{a} += {b}.cos()",
    "{a} += self.layer({b})",
    "{a} += self.table",
    "{a} *= 0.7",
    "{a} -= 0.5 * {b} - 1",
    "{a} /= 2 + {b}.abs()",
    "{a}.mul_({b}.sin())",
    "{a}.add_(self.table)",
    "{a}.clamp_(-0.5, 0.5)",
    "{a}.mul_(0.5).add_(0.1)",
    "{a}.tanh_()",
    "{a}.masked_fill_({b} > 0.3, 0.1)",
    "{a}[1] = {b}[2] * 2",
    "{a}[:, 2:] *= 0.5",
    "{a}[{a} > 0.3] = 0.3",
    "{a}.fill_diagonal_(0.1)",
    "{a} = F.elu({a}, inplace=True)",
    "{a} = self.act({a})",
    "{new} = self.act({a}.tanh())",
    "{a}[0].copy_({b}[1].sin())",
    "{a}[0], {a}[1] = {a}[1].sin(), {a}[0].cos()",
)
CALLS = (
    "{new} = pure({a})",
    "{a} = bump({a})",
    "{new} = bump({a}.tanh())",
    "shrink({a})",
    "{new} = self.block({a})",
    "{new} = self.refine({a}.sigmoid())",
    "{new} = accumulate({a})",
)
# These return a new tensor in the run, and one that someone else holds on another path.
SOMETIMES_NEW = (
    "{new} = self.maybe({a})",
    "{new} = self.project({a})",
    "{new} = self.initial({a})",
    "{new} = squash({a}, not flag)",
    "{new} = {b} if flag else {a}.tanh()",
    "{new} = {a}.sigmoid() if extra is None else extra",
    "{new} = accumulate({a}, extra)",
    "{new} = F.dropout({a}, 0.2, self.training)",
    "{new} = {a}.double().tanh().to({a}.dtype)",
    "{new} = {a}.to(torch.float64).to({a}.dtype)",
)
# What is saved here is None or a number on another path.
OPTIONAL_OPERANDS = (
    "{new} = weighted({a}, self.weight)\nif self.weight is not None:\n    self.weight *= 0.9",
    "{new} = F.linear({a}, {b}, None) * self.scale\nself.scale *= 0.9",
    "{new} = F.layer_norm({a}, (4, 4), self.weight)\nif self.weight is not None:\n    self.weight.mul_(0.9)",
)
# Most of these do nothing in the run.
BRANCHES = (
    "if flag:\n    {a} = {b}",
    "if flag:\n    {a} = {b}.t()",
    "if flag:\n    kept.append({a})",
    "if flag:\n    {a} = {a} + {b}",
    "if flag:\n    {a} *= 0.8",
    "if flag:\n    return {a} + {b}",
    "if flag:\n    kept.append(Record({a}).value)",
    "if not self.training:\n    self.act({a})",
    "if watch is not None:\n    watch({a})",
    "if watch is not None:\n    watch(Record({a}).value.detach())",
    "self.last = {a}",
    "self.last = {a}.detach()",
)
KINDS = {SAVERS: 6, VIEWS: 2, WRITES: 7, CALLS: 2, SOMETIMES_NEW: 3, OPTIONAL_OPERANDS: 0.4}

# The model gets one form of each attribute, method and parameter that its `forward` mentions.
ATTRIBUTES = {
    "layer": ("nn.Linear(4, 4)",),
    "act": (
        "nn.LeakyReLU(0.3, inplace=True)",
        "nn.ReLU(True)",
        "nn.ELU(inplace=True)",
        "activation()",
        "Gate()",
    ),
    "maybe": (
        "Noise()",
        "nn.Dropout(0.2)",
        "nn.Identity() if plain else nn.Tanh()",
        "nn.Sequential(*[nn.Tanh() for _ in range(0 if plain else 1)])",
        "nn.Sigmoid()",
    ),
    "block": (
        "nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.LeakyReLU(0.2, inplace=True))",
        "nn.Sequential(nn.LeakyReLU(0.2, inplace=True), nn.Linear(4, 4))",
        "nn.Sequential(nn.Identity() if plain else nn.Tanh(), activation())",
        "nn.Sequential(Noise(), nn.ELU(inplace=True))",
    ),
    "table": ("torch.linspace(-1, 1, 16).view(4, 4)",),  # no buffer, so it stays float32 in any model
    "weight": ("None if plain else torch.rand(4, 4)",),
    "scale": ("0.5 if plain else torch.tensor(0.5)",),
    "state": ("None",),
    "last": ("None",),
}
METHODS = {
    "project": "def project(self, t):\n    return t.tanh()",
    "refine": "def refine(self, t):\n    t -= 0.2 * t.cos()\n    return t",
    "initial": "def initial(self, t):\n    if self.state is None:\n        return t.tanh()\n    return self.state",
}
PARAMETERS = {"extra": "extra=None", "watch": "watch=None", "flag": "flag=False"}


@dataclass(frozen=True)
class Use:
    """A script that calls the model. It applies where the model's source holds the text `needs`."""

    name: str
    needs: str = ""
    definitions: str = ""
    build: str = "Net()"
    call: str = "out = net(x)"
    result: str = "out"
    low_precision: bool = False

    @property
    def script(self):
        slots = {"definitions": [self.definitions], "call": [self.call]}
        return fill("use", build=self.build, result=self.result, **slots)


def _subclass(name, needs, method):
    return Use(name, needs, f"class Variant(Net):\n    {method}", "Variant()")


TRAINING = Use("train")
# A repair has to hold for these even if no file of the project shows them.
PUBLIC_USES = (
    Use("evaluate", build="Net().eval()", call="with torch.no_grad():\n    out = net(x.detach())"),
    Use("bfloat16", build="Net().bfloat16()", call="out = net(x.bfloat16())", low_precision=True),
    Use("float64", build="Net().double()", call="out = net(x.double())"),
    Use("frozen", "nn.Linear", call="net.requires_grad_(False)\nout = net(x)"),
    Use("plain_model", "if plain", build="Net(plain=True)"),
    Use("flagged", "flag=", call="out = net(x, flag=True)"),
    Use("watched", "watch=", call="seen = []\nout = net(x, watch=seen.append)", result="out, seen"),
    Use("last_activation", "self.last", result="out, net.last"),
)
# These reach into the model, so they count only as files of the project.
PROJECT_USES = (
    Use(
        "mixed_precision",
        "nn.Linear",
        call='with torch.autocast("cpu"):\n    out = net(x)',
        low_precision=True,
    ),
    Use("reads_input", result="out, x"),
    Use("reads_extra", "extra=", call="extra = x.cos()\nout = net(x, extra=extra)", result="out, extra"),
    Use("relies_on_helper", "bump(", call="bump(x)\nout = x"),
    Use("relies_on_method", "def refine", call="net.refine(x)\nout = x"),
    Use("relies_on_layer", "self.block", call="out = net.block(x) + x"),
    Use(
        "streaming",
        "self.state",
        call="net.state = torch.ones(4, 4)\nwith torch.no_grad():\n    out = net(x * 1) + net(x * 2)",
        result="out, net.state",
    ),
    Use(
        "hooked",
        "nn.",
        "seen = []\ndef keep(module, inputs, output):\n    seen.append(output)",
        call="for child in net.children():\n    child.register_forward_hook(keep)\nout = net(x)",
        result="out, seen",
    ),
    Use("replaced_layer", "self.layer", call="net.layer = nn.Identity()\nout = net(x)"),
    _subclass("overrides_method", "def project", "def project(self, t):\n        return t"),
    _subclass(
        "calls_as_statement", "self.act", "def forward(self, x):\n        self.act(x)\n        return x"
    ),
    _subclass("adds_shortcut", "", "def forward(self, x):\n        return super().forward(x) + x"),
)


def draw(rng):
    model = model_source(rng)
    whole = model + parts_used_by(model)
    uses = [use for use in PROJECT_USES if use.needs in whole and rng.random() < _chance_of(use)]
    training = 'if __name__ == "__main__":\n' + textwrap.indent(TRAINING.script, "    ")
    files = lay_out({"layers.py": parts_used_by(model), "model.py": model, "train.py": training}, rng)
    modules = dict(files)
    paths = []
    for use in (*PUBLIC_USES, *uses):
        if use.needs not in whole:
            continue
        name, text = f"{use.name}.py", with_imports(use.script, modules)
        if use in uses or rng.random() < 0.1:
            files[name], text = text, None
        paths.append(OtherPath(use.name, name, outside=text, low_precision=use.low_precision))
    return Program("model", files, paths)


def _chance_of(use):
    """Most projects have few other scripts. With all of them, no rule would ever try its plainest edit."""
    fits_most_models = use.needs in ("", "nn.", "nn.Linear", "self.layer")
    return 0.12 if fits_most_models else 0.5


def model_source(rng):
    body = _body(rng)
    text = "\n".join(body)
    methods = [source for name, source in METHODS.items() if mentions(text, f"self.{name}")]
    text = "\n".join([text, *methods])
    attributes = []
    for name, forms in ATTRIBUTES.items():
        if mentions(text, f"self.{name}"):
            attributes.append(f"self.{name} = {rng.choice(forms)}")
    parameters = [parameter for name, parameter in PARAMETERS.items() if mentions(text, name)]
    return fill(
        "model", attributes=attributes, methods=methods, parameters=", ".join(["x", *parameters]), body=body
    )


def _body(rng):
    names = ["x"]

    def statement(template):
        # Recent tensors are written most, as they are in real code.
        a = rng.choice([*names[-3:], names[-1]])
        text = template.format(a=a, b=rng.choice(names), new=f"v{len(names)}")
        if "{new}" in template:
            names.append(f"v{len(names)}")
        return text

    def statements(count):
        lines = []
        for kind in rng.choices(list(KINDS), list(KINDS.values()), k=count):
            lines += statement(rng.choice(kind)).splitlines()
            if rng.random() < 0.2:
                lines += statement(rng.choice(BRANCHES)).splitlines()
        return lines

    body = []
    for _ in range(rng.randint(3, 7)):
        if rng.random() < 0.1:
            body.append("for _ in range(2):")
            body += [f"    {line}" for line in statements(rng.randint(1, 3))]
        else:
            body += statements(1)
    returned = " + ".join(dict.fromkeys([names[-1], rng.choice(names)]))
    if mentions("\n".join(body), "kept"):
        return ["kept = []", *body, f"return {returned} + sum(kept)"]
    return [*body, f"return {returned}"]
