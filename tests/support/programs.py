"""The programs under tests/fixtures, and frames for the smallest ones."""

import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
HEADER = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
TRAIN = (FIXTURES / "train.py").read_text()
SCRIPT = """
{prelude}
def f(x, flag=False):
{body}

w = torch.randn(4, 4, requires_grad=True)
result = f(w * 1)
(result * torch.randn(result.shape)).sum().backward()
"""


def script(body, prelude=""):
    body = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    return HEADER + SCRIPT.format(body=body, prelude=textwrap.dedent(prelude))


NETS = """
def mlp(n_out):
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, n_out))

G, D = mlp(3), mlp(1)
opt_g, opt_d = torch.optim.Adam(G.parameters(), 0.05), torch.optim.Adam(D.parameters(), 0.05)
"""
LOSSES = """
fake = G(torch.randn(6, 3))
score = D(fake)
d_loss = F.softplus(score).mean() + F.softplus(-D(torch.randn(6, 3))).mean()
g_loss = F.softplus(-score).mean()
"""
D_FIRST = "opt_d.zero_grad()\nd_loss.backward(retain_graph=True)\n"
G_LAST = "opt_g.zero_grad()\ng_loss.backward()\nopt_g.step()\n"


def loop(body, prelude=""):
    body = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    return f"{HEADER}{NETS}{textwrap.dedent(prelude)}\nfor step in range(3):\n{body}\n"
