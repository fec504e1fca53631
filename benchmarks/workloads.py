"""What is saved and loaded. Each workload is a flat dict, since every peer can hold one."""

import torch

WIDTH, LAYERS, VOCABULARY, CONTEXT = 768, 12, 50257, 1024


def gpt2_shapes():
    shapes = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (CONTEXT, WIDTH)}
    layer = {
        "ln_1": (WIDTH,),
        "attn.c_attn": (WIDTH, 3 * WIDTH),
        "attn.c_proj": (WIDTH, WIDTH),
        "ln_2": (WIDTH,),
        "mlp.c_fc": (WIDTH, 4 * WIDTH),
        "mlp.c_proj": (4 * WIDTH, WIDTH),
    }
    parts = {f"h.{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()}
    for name, shape in {**parts, "ln_f": (WIDTH,)}.items():
        shapes[f"{name}.weight"], shapes[f"{name}.bias"] = shape, shape[-1:]
    return shapes


def _filled(shapes):
    """Random values, cut from one pool because drawing 15 GB of them would take minutes."""
    sizes = [torch.Size(shape).numel() for shape in shapes.values()]
    pool = torch.randn(max(sizes) + len(sizes), generator=torch.Generator().manual_seed(0))
    return {
        name: pool[start : start + size].clone().view(shape).detach()
        for start, ((name, shape), size) in enumerate(zip(shapes.items(), sizes, strict=True))
    }


def large(scale=1, shrink=1):
    """GPT-2 with Adam's two moments: 444 tensors, 1.49 GB."""
    roles = [f"{role}{copy or ''}" for copy in range(scale) for role in ("model", "avg", "avg_sq")]
    shapes = {n: (max(1, rows // shrink), *rest) for n, (rows, *rest) in gpt2_shapes().items()}
    return _filled({f"{role}.{n}": shape for role in roles for n, shape in shapes.items()})


def small(scale=1, shrink=1):
    """20,000 tensors of 4 KiB."""
    count = 20_000 * scale // shrink
    return _filled({f"block.{n // 4}.w{n % 4}": (32, 32) for n in range(count)})


def gpt2(trained):
    """The real model, with its optimizer."""
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    optimizer = torch.optim.AdamW(model.parameters())
    if trained:
        model(torch.tensor([[1, 2, 3]])).logits.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def size_of(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())
