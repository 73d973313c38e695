"""Training loops: every step has to receive the gradients of the program as written."""

import textwrap

import pytest
import torch

from oracle import assert_same_program, changed_lines, observe
from programs import D_FIRST, G_LAST, LOSSES, loop

SAFE = {
    "a GAN": (
        loop(f"{LOSSES}{D_FIRST}# the critic learns\nopt_d.step()\n{G_LAST}"),
        ["+g_loss.backward(inputs=list(G.parameters()))"],
    ),
    "a frozen layer": (
        loop(f"{LOSSES}{D_FIRST}opt_d.step()\n{G_LAST}", "G[0].bias.requires_grad_(False)"),
        ["+g_loss.backward(inputs=[p for p in G.parameters() if p.requires_grad])"],
    ),
    "a scheduler that goes with its step": (
        loop(
            f"{LOSSES}{D_FIRST}opt_d.step()\ndecay.step()\n{G_LAST}",
            "decay = torch.optim.lr_scheduler.ExponentialLR(opt_d, 0.5)",
        ),
        [],
    ),
    "what another network made": (
        loop(
            """
            fake = G(torch.randn(6, 3))
            opt_g.zero_grad()
            D(fake).mean().backward(retain_graph=True)
            opt_g.step()
            d_loss = -D(fake).mean()
            opt_d.zero_grad()
            d_loss.backward()
            opt_d.step()
            """
        ),
        ["+d_loss = -D(fake.detach()).mean()"],
    ),
    "GradScaler": (
        loop(
            f"{LOSSES}opt_d.zero_grad()\nscaler.scale(d_loss).backward(retain_graph=True)\nscaler.step(opt_d)\n"
            "opt_g.zero_grad()\nscaler.scale(g_loss).backward()\nscaler.step(opt_g)\nscaler.update()",
            "scaler = torch.amp.GradScaler('cpu')",
        ),
        ["+scaler.scale(g_loss).backward(inputs=list(G.parameters()))"],
    ),
    "a step inside a helper": (
        loop(
            f"{LOSSES}update(opt_d, d_loss)\nupdate(opt_g, g_loss)".replace(
                "(-score)", "(-D(G(fake.detach())))"
            ),
            "def update(opt, loss):\n    opt.zero_grad()\n    loss.backward(retain_graph=True)\n    opt.step()",
        ).replace("score = D(fake)", "score = D(fake.detach())"),
        [],
    ),
    "shared parameters": (
        loop(
            f"{LOSSES}{D_FIRST}opt_d.step()\n{G_LAST}",
            "both = [*G.parameters(), *D.parameters()]\nopt_both = torch.optim.SGD(both, 0.1)",
        ).replace("    opt_g.", "    opt_both."),
        ["+g_grads = torch.autograd.grad(g_loss, both, retain_graph=True, allow_unused=True)"],
    ),
    "agents in a loop": (
        loop(
            """
            outputs = [net(torch.randn(6, 3)) for net in (G, D)]
            losses = [(outputs[0] * outputs[1]).mean(), (outputs[0] - outputs[1]).pow(2).mean()]
            for agent, opt, loss in zip((G, D), (opt_g, opt_d), losses):
                opt.zero_grad()
                loss.backward(retain_graph=True)
                opt.step()
            """
        ),
        ["+loss.backward(retain_graph=True, inputs=list(agent.parameters()))"],
    ),
    "agents that score each other": (
        loop(
            f"{LOSSES}for agent, opt, loss in [(D, opt_d, d_loss), (G, opt_g, g_loss)]:\n"
            "    opt.zero_grad()\n    loss.backward(retain_graph=True)\n    opt.step()"
        ),
        ["+for agent, opt, loss in [(D, opt_d, d_loss), (G, opt_g, g_loss)]:"],
    ),
    "optimizers in a dict": (
        loop(
            f"{LOSSES}for key, loss in dict(d=d_loss, g=g_loss).items():\n"
            "    opts[key].zero_grad()\n    loss.backward(retain_graph=True)\n    opts[key].step()",
            "opts = dict(d=opt_d, g=opt_g)",
        ),
        ["+for key, loss in dict(d=d_loss, g=g_loss).items():"],
    ),
    "a clip that goes with its step": (
        loop(
            f"{LOSSES}{D_FIRST}opt_d.step()\nfor p in D.parameters():\n    p.data.clamp_(-0.3, 0.3)\n"
            f"if step % 2:\n{textwrap.indent(G_LAST, '    ')}"
        ),
        ["+g_loss.backward(inputs=list(G.parameters()))"],
    ),
    "SGD by hand": (
        loop(
            f"{LOSSES}D.zero_grad()\nd_loss.backward(retain_graph=True)\n"
            "with torch.no_grad():\n    for p in D.parameters():\n        p -= 0.3 * p.grad\n"
            "G.zero_grad()\ng_loss.backward()\n"
            "with torch.no_grad():\n    for p in G.parameters():\n        p -= 0.3 * p.grad\nD.zero_grad()"
        ),
        ["+g_loss.backward(inputs=list(G.parameters()))"],
    ),
    "weight clipping": (
        loop(
            f"{LOSSES}opt_d.zero_grad()\nwith torch.no_grad():\n    for p in D.parameters():\n"
            "        p.clamp_(-0.2, 0.2)\nd_loss.backward()\nopt_d.step()"
        ),
        ["+d_loss.backward()"],
    ),
    "a target update": (
        loop(
            f"{LOSSES}follow()\n{G_LAST}",
            "@torch.no_grad()\ndef follow():\n    D[2].weight.lerp_(G[2].weight[:1], 0.5)\nD.requires_grad_(False)",
        ),
        ["+follow()"],
    ),
    "an initialiser": (loop(f"{LOSSES}nn.init.normal_(D[2].weight)\n{G_LAST}"), []),
    "a fused step": (
        loop(
            f"{LOSSES}{D_FIRST}opt_d.step()\n{G_LAST}",
            "opt_d = torch.optim.Adam(D.parameters(), 0.05, fused=True)",
        ),
        ["+g_loss.backward(inputs=list(G.parameters()))"],
    ),
}


@pytest.mark.parametrize("name", SAFE)
def test_safe_repair(project, name):
    source, expected = SAFE[name]
    project.write("train.py", source, header="")
    report = project.fix("train.py")
    assert report.exit_code == 0 and report.findings, str(report)
    assert "saved_tensors_hooks" not in report.diff
    assert set(expected) <= set(changed_lines(source, project.read("train.py"))), report.diff
    assert_same_program(project.read("train.py"), source)


UPDATE = "opt_g.zero_grad()\nloss.backward(retain_graph=True)\nopt_g.step()\n"
RECURRENT = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(3, 3)
        self.state = None

    def forward(self, x):
        self.state = self.cell(x, self.state)
        return self.state[0]

G = Net()
opt_g = torch.optim.SGD(G.parameters(), 0.5)
"""
STALE = {  # the faulty loop, what comes before it, and the loop as it was meant
    "recurrent state": (
        f"h = G(h)\nloss = h.pow(2).mean()\n{UPDATE}",
        "h = torch.ones(2, 3)",
        f"h = G(h.detach())\nloss = h.pow(2).mean()\n{UPDATE}",
    ),
    "state inside the model": (
        f"loss = G(torch.ones(2, 3)).sum()\n{UPDATE}",
        RECURRENT,
        f"loss = G(torch.ones(2, 3)).sum()\n{UPDATE}G.state = [t.detach() for t in G.state]",
    ),
    "a running loss": (
        f"loss += G(torch.randn(2, 3)).pow(2).mean()\n{UPDATE}",
        "loss = 0",
        f"loss = G(torch.randn(2, 3)).pow(2).mean()\n{UPDATE}",
    ),
    "class centres": (
        f"z = G(torch.randn(2, 3))\nloss = (z - centre).pow(2).mean()\n{UPDATE}centre = 0.5 * centre + z.mean(0)",
        "centre = torch.zeros(3)",
        f"z = G(torch.randn(2, 3))\nloss = (z - centre).pow(2).mean()\n{UPDATE}"
        "centre = 0.5 * centre + z.mean(0).detach()",
    ),
    "a rollout": (
        f"loss = (2 * G(x) - old).exp().mean()\n{UPDATE}",
        "x = torch.randn(2, 3)\nold = G(x)",
        f"loss = (2 * G(x) - old.detach()).exp().mean()\n{UPDATE}",
    ),
    "a network that gets its gradients in no other way": (
        f"loss = (G(x) * score).sin().mean()\n{UPDATE}",
        "x = torch.randn(2, 3)\nscore = D(G(x))",
        f"loss = (G(x) * D(G(x))).sin().mean()\n{UPDATE}",
    ),
    "features that a detach would freeze": (
        f"loss = D(features).pow(2).mean()\n{UPDATE}",
        "x = torch.randn(2, 3)\nhidden = G(x)\nfeatures = hidden.tanh()",
        f"loss = D(G(x).tanh()).pow(2).mean()\n{UPDATE}",
    ),
    "a loss term that a detach would turn into a constant": (
        f"loss = G(torch.randn(2, 3)).pow(2).mean() + 0.5 * boundary\n{UPDATE}",
        "boundary = (G(torch.zeros(1, 3)) - 1).pow(2).mean()",
        f"loss = G(torch.randn(2, 3)).pow(2).mean() + 0.5 * (G(torch.zeros(1, 3)) - 1).pow(2).mean()\n{UPDATE}",
    ),
    "two steps on one forward": (
        f"z = G(torch.ones(2, 3))\nloss = z.sum()\n{UPDATE}other = z.pow(2).sum()\n{UPDATE.replace('loss', 'other')}",
        "",
        f"loss = G(torch.ones(2, 3)).sum()\n{UPDATE}loss = G(torch.ones(2, 3)).pow(2).sum()\n{UPDATE}",
    ),
}


@pytest.mark.parametrize("name", STALE)
def test_stale_graph(project, name):
    faulty, prelude, meant = STALE[name]
    source = loop(faulty, prelude)
    project.write("train.py", source, header="")
    report = project.fix("train.py")
    assert (report.exit_code, project.read("train.py")) == (1, source)
    assert {finding.kind for finding in report.findings} == {"stale-graph"}

    report = project.fix("train.py", unsafe_fixes=True)
    assert report.exit_code == 0, str(report)
    assert "weaker check" in str(report)
    torch.testing.assert_close(observe(project.read("train.py")), observe(loop(meant, prelude)))


def test_an_advantage_is_detached_and_not_computed_again(project):
    prelude = "x = torch.randn(2, 3)\nD(x).sum().backward()\nopt_d.step()\nold = G(x)\nadvantage = 1 - D(x)"
    project.write("train.py", loop(f"loss = (G(x) * advantage * old).sin().mean()\n{UPDATE}", prelude), "")
    assert "+advantage = (1 - D(x)).detach()" in project.fix("train.py", unsafe_fixes=True).diff


def test_safe_repairs_are_written_while_an_unsafe_one_waits(project):
    project.write(
        "train.py",
        loop(f"h = G(h)\ny = h.exp()\ny += 1\nloss = y.mean()\n{UPDATE}", "h = torch.ones(2, 3)"),
        "",
    )
    report = project.fix("train.py")
    assert report.exit_code == 1
    assert [finding.repair.status for finding in report.findings] == ["applied", "needs-unsafe-fixes"]
    assert "y = y + 1" in project.read("train.py") and "detach" not in project.read("train.py")
    assert "still bridged" in str(report)


def test_a_step_that_the_run_skips_keeps_its_gradients(project):
    extra = "if TRAIN_BOTH:\n    opt_d.step()"
    source = loop(f"{LOSSES}{D_FIRST}opt_d.step()\n{G_LAST}{extra}", "TRAIN_BOTH = False")
    project.write("train.py", source, header="")
    assert project.fix("train.py").exit_code == 0
    assert_same_program(
        *(text.replace("BOTH = False", "BOTH = True") for text in (project.read("train.py"), source))
    )


OTHER_PATHS = {  # what stands between the critic's step and the generator's update, and what comes before the loop
    "a continue": ("if OTHER and step:\n    continue", ""),
    "a break": ("if OTHER and step:\n    break", ""),
    "a use of the updated network": ("if OTHER:\n    g_loss = g_loss + D(G(torch.ones(2, 3))).mean()", ""),
    "the same inside a helper": (
        "g_loss = extended(g_loss)",
        "def extended(loss):\n    return loss + D(G(torch.ones(2, 3))).mean() if OTHER else loss",
    ),
    "another term of the loss": ("if OTHER:\n    g_loss = g_loss + fake.abs().mean()", ""),
    "a scheduler": (
        "noted = 1\nif OTHER:\n    scheduler.step()",
        "scheduler = torch.optim.lr_scheduler.ExponentialLR(opt_d, 0.5)",
    ),
    "a layer that is frozen": ("", "if OTHER:\n    G[0].requires_grad_(False)"),
    "a group that is added": (
        "g_loss = g_loss * E.weight.sum() if OTHER else g_loss",
        "E = mlp(1)[0]\nif OTHER:\n    opt_g.add_param_group({'params': E.parameters()})",
    ),
    "parameters that depend on a flag": (
        "g_loss = g_loss * E.weight.sum() if OTHER else g_loss",
        "E = mlp(1)[0]\nopt_g = torch.optim.SGD([*G.parameters(), *(E.parameters() if OTHER else ())], 0.1)",
    ),
}


@pytest.mark.parametrize("name", OTHER_PATHS)
def test_a_reordering_holds_on_a_path_that_did_not_run(project, name):
    between, prelude = OTHER_PATHS[name]
    source = loop(f"{LOSSES}{D_FIRST}opt_d.step()\n{between}\n{G_LAST}", f"OTHER = False\n{prelude}")
    project.write("train.py", source, header="")
    report = project.fix("train.py")
    assert report.exit_code == 0, str(report)
    assert_same_program(
        *(t.replace("OTHER = False", "OTHER = True") for t in (project.read("train.py"), source))
    )


def test_gradients_that_another_setting_accumulates_are_kept(project):
    due = "if (step + 1) % EVERY == 0:\n   "
    body = f"{LOSSES}d_loss.backward(retain_graph=True)\n{due} opt_d.step()\ng_loss.backward()\n"
    source = loop(f"{body}{due} opt_g.step(); opt_g.zero_grad(); opt_d.zero_grad()", "EVERY = 1")
    project.write("train.py", source, header="")
    assert project.fix("train.py").exit_code == 0
    assert_same_program(
        *(text.replace("EVERY = 1", "EVERY = 2") for text in (project.read("train.py"), source))
    )


def test_a_second_phase_is_reached_or_else_named(project):
    first = loop(f"loss = G(torch.ones(2, 3)).sum()\n{UPDATE}").replace("range(3)", "range(300)")
    project.write(
        "train.py", f"{first}for _ in range(2):\n    G(torch.ones(3)).exp().add_(1).sum().backward()\n", ""
    )
    assert project.check("train.py").exit_code == 1
    (note,) = project.check("train.py", steps=3).notes
    assert f"the backward pass at train.py:{len(first.splitlines()) + 2}" in note


def test_a_teacher_that_is_replaced_through_data_is_a_silent_fault(project):
    follow = "def follow():\n    D.weight.data = D.weight.data * 0.5"
    body = f"loss = D(G(torch.randn(2, 3))).sin().mean()\nfollow()\n{UPDATE}"
    project.write("train.py", loop(body, f"D = nn.LayerNorm(3)\n{follow}"), header="")
    report = project.fix("train.py")
    assert [(f.kind, f.repair.rule) for f in report.findings] == [("silent-wrong-gradient", "move-update")]


def test_an_endless_reordered_loop_is_stopped_at_a_comparable_point(project):
    source = loop(f"{LOSSES}{D_FIRST}opt_d.step()\n{G_LAST}print(g_loss.item())")
    project.write("train.py", source.replace("for step in range(3):", "while True:"), header="")
    report = project.fix("train.py", steps=4)
    assert report.exit_code == 0, str(report)
    assert (report.targets[0].stopped, report.targets[0].steps) == (True, 8)


def test_the_default_reaches_a_fault_in_every_fifth_iteration(project):
    body = f"y = G(torch.ones(2, 3)).exp()\nif step % 5 == 4:\n    y += 1\nloss = y.mean()\n{UPDATE}"
    project.write("train.py", loop(body).replace("range(3)", "range(10**9)"), header="")
    assert project.check("train.py").exit_code == 1
    short = project.check("train.py", steps=3)
    assert [place.source.strip() for place in short.never_ran] == ["y += 1"]
    assert "never reached" in str(short)
