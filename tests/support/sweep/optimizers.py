"""Every optimizer of torch and of pytorch-optimizer, with its default settings where it has any."""

import functools

import torch
from torch import nn

_HESSIAN = ("adahessian", "sophiah")
_MUON_LIKE = ("muon", "adamuon", "adago", "normuon", "muonclip")


def _network():
    return nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 4))


def _matrix():
    return nn.Linear(6, 4, bias=False)


def _case(make, network=_network, inputs=lambda: torch.randn(5, 6), advance=None, **backward):
    """`make` takes the model. `advance` takes the optimizer and a closure that fills the grads."""

    def step(tree):
        model, optimizer, batch = tree["model"], tree["optimizer"], inputs()

        @torch.enable_grad()
        def closure():
            model.zero_grad()
            loss = (model(batch) - 1).square().mean()
            loss.backward(**backward)
            return loss

        loss = closure()
        advance(optimizer, closure) if advance else optimizer.step()
        model.zero_grad()
        return loss

    def case():
        model = network()
        return {"model": model, "optimizer": make(model)}, step

    return case


def _plain(cls, **settings):
    return lambda model: cls(model.parameters(), **settings)


def _with_closure(optimizer, closure):
    optimizer.step(closure)


def of_torch():
    classes = [each for each in vars(torch.optim).values() if isinstance(each, type)]
    cases = {c.__name__: _case(_plain(c)) for c in classes if c is not torch.optim.Optimizer}
    cases["LBFGS"] = _case(_plain(torch.optim.LBFGS, max_iter=3), advance=_with_closure)
    cases["SGD"] = _case(_plain(torch.optim.SGD, lr=0.1, momentum=0.9))
    cases["SparseAdam"] = _case(
        _plain(torch.optim.SparseAdam),
        lambda: nn.Embedding(9, 4, sparse=True),
        lambda: torch.randint(9, (5,)),
    )
    if "Muon" in cases:
        cases["Muon"] = _case(_plain(torch.optim.Muon), _matrix)
    return cases


def _split_for_muon(cls, model):
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == flag], "use_muon": flag}
        for flag in (True, False)
    ]
    return cls(groups)


def _low_rank(cls, model):
    group = {"rank": 2, "update_proj_gap": 3, "scale": 1.0, "projection_type": "std"}
    return cls([{"params": [p for p in model.parameters() if p.ndim > 1], **group}])


def of_pytorch_optimizer():
    import pytorch_optimizer as library

    classes = {name: library.load_optimizer(name) for name in library.get_supported_optimizers()}
    classes = {n: c for n, c in classes.items() if c.__module__.startswith("pytorch_optimizer")}
    cases = {name: _case(_plain(cls)) for name, cls in classes.items()}

    def adam(model):
        return torch.optim.AdamW(model.parameters())

    for name in _HESSIAN:
        cases[name] = _case(_plain(classes[name]), create_graph=True)
    for name in classes.keys() & _MUON_LIKE:
        cases[name] = _case(functools.partial(_split_for_muon, classes[name]))
    for name in ("galore", "fira", "apollo"):
        cases[f"{name}_low_rank"] = _case(functools.partial(_low_rank, classes[name]))
    for cls in (library.Lookahead, library.OrthoGrad, library.TRAC, classes["magma"]):
        cases[cls.__name__.lower()] = _case(lambda model, cls=cls: cls(adam(model)))
    for cls in (library.SAM, library.LookSAM, library.FriendlySAM):
        make = _plain(cls, base_optimizer=torch.optim.AdamW)
        cases[cls.__name__.lower()] = _case(make, advance=_with_closure)
    return cases | {
        "adammini": _case(classes["adammini"]),
        "alig": _case(_plain(classes["alig"], max_lr=0.1), advance=_with_closure),
        "spectralsphere": _case(_plain(classes["spectralsphere"]), _matrix),
        "ssam": _case(_plain(classes["ssam"]), advance=_with_closure),
        "bsam": _case(_plain(classes["bsam"], num_data=100), advance=_with_closure),
        "ranger21": _case(_plain(classes["ranger21"], num_iterations=100)),
    }
