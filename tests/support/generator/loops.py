"""A loop that trains two networks, G and D, with random statements around the steps and options that are off."""

import re
from dataclasses import dataclass

from generator import models
from generator.program import OtherPath, Program, fill, lay_out, parts_used_by

LOSSES = (
    # One score serves both losses.
    "score = D(fake)\nd_loss = F.softplus(score).mean() + F.softplus(-D(real)).mean()\n"
    "g_loss = F.softplus(-score).mean()",
    "d_loss = F.softplus(D(fake.detach())).mean() + F.softplus(-D(real)).mean()\n"
    "g_loss = F.softplus(-D(fake)).mean()",
    "d_loss = D(fake).mean() - D(real).tanh().mean()\ng_loss = F.mse_loss(fake, real) - D(fake).mean()",
    # An actor and its critic.
    "d_loss = (D(real) - 1).pow(2).mean()\ng_loss = -D(fake).mean()",
)
OPTIMIZERS = (
    "SGD({}, 0.2)",
    "SGD({}, 0.2, momentum=0.5)",
    "SGD({}, 0.2, weight_decay=0.1)",
    "Adam({}, 0.1, eps=1e-3)",
)
PARAMETERS = ("{}.parameters()", "{}.parameters()", "[p for p in {}.parameters() if p.requires_grad]")
LATE = "if step % 4 == 2:\n    "  # the run takes two steps


@dataclass(frozen=True)
class Feature:
    """Statements for several places of a loop. `NET` and `OPT` stand for one network and its optimizer."""

    name: str
    networks: str = ""  # before the optimizers are built
    setup: str = ""
    inputs: str = ""
    before_step: str = ""
    after_step: str = ""
    at_end: str = ""


_STEM = "stem = mlp(4)"
_STEM_INPUT = "if args.joint:\n    z = stem(z)"
FEATURES = (
    # Frozen parameters
    Feature("frozen by an option", networks="if args.finetune:\n    freeze(NET)"),
    Feature("always frozen", networks="freeze(NET)"),
    Feature("trained by an option", networks="if not args.train_all:\n    freeze(NET)"),
    Feature("thawed late", setup="freeze(NET)", inputs=LATE + "thaw(NET)"),
    Feature("frozen late", inputs=LATE + "freeze(NET)"),
    # More to train
    Feature(
        "optional optimizer",
        networks=_STEM,
        setup="opt_stem = torch.optim.SGD(stem.parameters(), 0.2) if args.joint else None",
        inputs=_STEM_INPUT,
        at_end="if opt_stem is not None:\n    opt_stem.step()\n    opt_stem.zero_grad()",
    ),
    Feature(
        "list of optimizers",
        networks=_STEM,
        setup="others = []\nif args.joint:\n    others.append(torch.optim.SGD(stem.parameters(), 0.2))",
        inputs="z = stem(z)",
        at_end="for other in others:\n    other.step()\n    other.zero_grad()",
    ),
    Feature(
        "optional group",
        networks=_STEM,
        setup='if args.joint:\n    opt_g.add_param_group({"params": stem.parameters()})',
        inputs=_STEM_INPUT,
    ),
    Feature(
        "third optimizer",
        networks=_STEM,
        setup="opt_stem = torch.optim.SGD(stem.parameters(), 0.2)",
        inputs="z = stem(z)",
        at_end="opt_stem.step()\nopt_stem.zero_grad()",
    ),
    Feature(
        "prior stepped by hand",
        setup="prior = torch.zeros(4, requires_grad=args.learn_prior)\nlog.append(prior)",
        inputs="z = z + prior",
        at_end="if args.learn_prior:\n    prior.data -= 0.2 * prior.grad\n    prior.grad = None",
    ),
    # Statements around a step
    Feature(
        "moving average",
        setup="average = {name: p.detach().clone() for name, p in NET.named_parameters()}\nlog.append(average)",
        after_step="for name, p in NET.named_parameters():\n    average[name] = 0.5 * (average[name] + p.detach())",
    ),
    Feature("snapshot", after_step=LATE + "log.append(copy.deepcopy(NET.state_dict()))"),
    Feature(
        "pruning mask",
        setup="pruned = list(NET.parameters())[0]\nmask = torch.rand(4, 4) > 0.5",
        after_step="if args.prune:\n    with torch.no_grad():\n        pruned.mul_(mask)",
    ),
    Feature("weight clipping", after_step="clip_weights(NET)"),
    Feature("optional weight clipping", after_step="if args.clip_weights:\n    clip_weights(NET)"),
    Feature(
        "callbacks",
        setup="callbacks = [clip_weights] if args.callbacks else []",
        after_step="for callback in callbacks:\n    callback(NET)",
    ),
    Feature(
        "scheduler",
        setup="decay = torch.optim.lr_scheduler.ExponentialLR(OPT, 0.5)",
        after_step=LATE + "decay.step()",
    ),
    Feature("rate set by hand", after_step='if args.anneal:\n    OPT.param_groups[0]["lr"] *= 0.5'),
    Feature("logged loss", after_step="log.append(d_loss.item())"),
    Feature("logged weights", after_step="if args.verbose:\n    log.append(size_of(NET.parameters()))"),
    Feature(
        "logged gradients",
        at_end="if args.verbose:\n    log.append(size_of(p.grad for p in NET.parameters()))",
    ),
    Feature(
        "validation", after_step=LATE + "with torch.no_grad():\n        log.append(NET(torch.randn(4, 4)))"
    ),
    Feature("gradient clipping", before_step="nn.utils.clip_grad_norm_(NET.parameters(), 0.1)"),
    Feature(
        "optional gradient clipping", before_step=LATE + "nn.utils.clip_grad_norm_(NET.parameters(), 0.1)"
    ),
    Feature("warm-up", after_step="if args.warm_up and step == 0:\n    continue"),
)
OVERRIDDEN_HOOK = Feature("overridden hook", after_step="self.on_update()")
# In a trainer these names become attributes.
_SHARED = re.compile(
    r"(?<![\w.\"])(G|D|stem|args|log|opt_\w+|others|prior|average|pruned|mask|callbacks|decay|scaler)\b"
)


def draw(rng):
    features = [_for_one_network(feature, rng) for feature in _features(rng)]
    is_class = rng.random() < 0.4
    if is_class and rng.random() < 0.4:
        features.append(_for_one_network(OVERRIDDEN_HOOK, rng))
    scaled = rng.random() < 0.12
    setup = ["log = []", _optimizer("g", rng), _optimizer("d", rng), *_statements(features, "setup")]
    if scaled:
        setup.append(
            'scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=1, enabled=args.amp)'
        )
    body = _body(features, scaled, rng)
    networks = _statements(features, "networks")
    sections = {"model.py": "", "trainer.py": "", "careful.py": ""}
    generator = "mlp(4)"
    if rng.random() < 0.12:
        sections["model.py"], generator = models.model_source(rng), "nn.Sequential(nn.Linear(4, 4), Net())"
    options = _options(*networks, *setup, *body)
    if is_class:
        trainer = _add_trainer(sections, setup, body, rng)
        options += _options(trainer["trainer"])
    declarations = [f'parser.add_argument("{option}", action="store_true")' for option in options]
    start = [fill("options", options=declarations, generator=generator, networks=networks)]
    if is_class:
        sections["train.py"] = fill("trainer_loop", start=start, **trainer)
    else:
        sections["train.py"] = fill("loop", start=start, setup=setup, body=body)
    files = lay_out({"parts.py": parts_used_by(*sections.values()), **sections}, rng)
    return Program("loop", files, _other_paths(options))


def _features(rng):
    chosen = rng.sample(FEATURES, rng.randint(0, 3))
    with_stem = [feature for feature in chosen if feature.networks == _STEM]
    return [feature for feature in chosen if feature not in with_stem[1:]]


def _for_one_network(feature, rng):
    """Returns the feature's statements by place. Those around a step go under a place such as `after_step d`."""
    letter = rng.choice("ddg")
    placed = {}
    for place, text in vars(feature).items():
        if place != "name" and text:
            key = f"{place} {letter}" if place.endswith("_step") else place
            placed[key] = text.replace("NET", letter.upper()).replace("OPT", f"opt_{letter}")
    return placed


def _statements(features, place):
    return [feature[place] for feature in features if place in feature]


def _optimizer(letter, rng):
    parameters = rng.choice(PARAMETERS).format(letter.upper())
    return f"opt_{letter} = torch.optim.{rng.choice(OPTIMIZERS).format(parameters)}"


def _body(features, scaled, rng):
    losses = rng.choice(LOSSES)
    body = [
        "z, real = torch.randn(4, 4), torch.randn(4, 4)",
        *_statements(features, "inputs"),
        "fake = G(z)",
        losses,
    ]
    first, second = rng.choice(["dg", "dg", "dg", "gd"])
    clearing = rng.choice(["before backward", "before backward", "after step", "at the top"])
    if clearing == "at the top":
        body += ["opt_d.zero_grad()", "opt_g.zero_grad()"]
    for letter in (first, second):
        loss, optimizer = f"{letter}_loss", f"opt_{letter}"
        if clearing == "before backward":
            body.append(f"{optimizer}.zero_grad()")
        if scaled:
            loss = f"scaler.scale({loss})"
        body.append(f"{loss}.backward({'retain_graph=True' if letter == first else ''})")
        body += _statements(features, f"before_step {letter}")
        body.append(_step(optimizer, scaled, rng))
        if clearing == "after step":
            body.append(f"{optimizer}.zero_grad()")
        body += _statements(features, f"after_step {letter}")
    return body + _statements(features, "at_end")


def _step(optimizer, scaled, rng):
    if scaled:
        return f"scaler.step({optimizer})\nscaler.update()"
    if rng.random() < 0.08:
        return f"if not args.skip_steps or step % 2:\n    {optimizer}.step()"
    return f"{optimizer}.step()"


def _add_trainer(sections, setup, body, rng):
    """Moves the loop's body into a class, and returns the slots of the script that builds it."""

    def on_self(statements):
        return [_SHARED.sub(r"self.\1", text).replace("continue", "return") for text in statements]

    names = ["G", "D", "args"]
    if any("stem" in text for text in body):
        names.append("stem")
    parameters = ", ".join(names)
    attributes = [f"self.{name} = {name}" for name in names]
    sections["trainer.py"] = fill(
        "trainer", parameters=parameters, setup=attributes + on_self(setup), body=on_self(body)
    )
    if "self.on_update()" not in body:
        return {"trainer": "Trainer", "parameters": parameters}
    override = rng.choice(
        ["clip_weights(D)", "log.append(size_of(D.parameters()) + size_of(G.parameters()))"]
    )
    sections["careful.py"] = fill("careful_trainer", body=on_self([override]))
    return {"trainer": "(CarefulTrainer if args.careful else Trainer)", "parameters": parameters}


def _options(*texts):
    names = dict.fromkeys(re.findall(r"\bargs\.(\w+)", "\n".join(texts)))
    return [f"--{name.replace('_', '-')}" for name in names]


def _other_paths(options):
    longer = ("--steps", "4")
    paths = [OtherPath("more steps", args=longer)]
    paths += [OtherPath(option, args=(option, *longer)) for option in options]
    if len(options) > 1:
        paths.append(OtherPath("all options", args=(*options, *longer)))
    return paths
