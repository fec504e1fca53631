"""Publishing a mixture of experts and restoring its folder, beside Transformers' own calls.

python benchmarks/publishing.py [--layers 4] [--width 1024] [--rounds 3] [--folder DIR]
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from measuring import interleave, sync

import portackpt


def on_meta(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def touched(model):
    """from_pretrained maps the weights that it need not convert, and reads them only on use."""
    for parameter in model.parameters():
        parameter.detach().view(-1)[::2048].sum()
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", default=".")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    width, layers = arguments.width, arguments.layers
    config = transformers.MixtralConfig(
        vocab_size=8 * width,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
    )
    model = on_meta(config).to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    for parameter in model.parameters():
        parameter.detach().fill_(0.5)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        run, flat, hub, out = (Path(folder, name) for name in ("run.h5", "flat.h5", "hub", "out"))
        portackpt.save(model, run)
        portackpt.save(model.state_dict(), flat)
        model.save_pretrained(hub)

        def save_pretrained():
            model.save_pretrained(out)
            sync(out / "model.safetensors")

        def restore_on_meta():
            portackpt.restore(made := on_meta(config), hub)
            return made

        works = {
            "`convert`, from an object": lambda: portackpt.convert(run, f"{out}/"),
            "`convert`, with `config`": lambda: portackpt.convert(flat, f"{out}/", config=hub),
            "`save_pretrained` and a sync": save_pretrained,
            "`restore`": lambda: portackpt.restore(model, hub),
            "Building on meta, and `restore`": restore_on_meta,
            "`from_pretrained`": lambda: touched(type(model).from_pretrained(hub)),
        }
        samples = interleave(
            works, arguments.rounds, before=lambda _: shutil.rmtree(out, ignore_errors=True)
        )
    print(
        f"Mixtral of {2 * model.num_parameters() / 2**20:.1f} MiB; medians of {arguments.rounds}\n"
    )
    print("| Call | Milliseconds | Added MiB |\n|---|--:|--:|")
    for name, found in samples.items():
        print(f"| {name} | {found.median * 1000:.0f} | {found.peak / 2**20:.0f} |")


if __name__ == "__main__":
    main()
