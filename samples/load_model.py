"""Loads a Hugging Face folder into a torch model, checks it, and prints its time beside safetensors'.

python samples/load_model.py FOLDER
python samples/load_model.py distilbert/distilgpt2    # which is downloaded first
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
import transformers

import cudabind as cb


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a folder with config.json and safetensors files, or a name on the hub")
    parser.add_argument("--device", default="cuda" if cb.devices() else "host")
    parser.add_argument("--progress", action="store_true")
    return parser.parse_args(arguments)


def blank_model(folder: Path, listed: cb.TensorList, place: torch.device) -> Any:
    """With random weights, in the dtype of the largest one in the files."""
    config = transformers.AutoConfig.from_pretrained(folder)
    largest = max(listed.shapes, key=lambda name: torch.Size(listed.shapes[name]).numel())
    kind = getattr(transformers, config.architectures[0]) if config.architectures else None
    with place:
        model = transformers.AutoModel.from_config(config) if kind is None else kind(config)
    return model.to(getattr(torch, listed.dtypes[largest].name))


def under_the_files_names(model: Any, listed: cb.TensorList) -> dict[str, torch.Tensor]:
    """Some checkpoints hold only the base model, and so leave out its prefix."""
    prefix = f"{model.base_model_prefix}."
    state = model.state_dict()
    return {name if name in listed.shapes else name.removeprefix(prefix): it for name, it in state.items()}


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_options(arguments)
    if not (folder := Path(options.model).expanduser()).is_dir():
        wanted = ["config.json", "model*.safetensors*"]
        folder = Path(huggingface_hub.snapshot_download(options.model, allow_patterns=wanted))
    device, listed = cb.Device(options.device), cb.list_tensors(folder)
    place = torch.device(str(device) if device.kind == "cuda" else "cpu")
    state = under_the_files_names(blank_model(folder, listed, place), listed)
    files = [folder / "model.safetensors"]
    if not files[0].exists():
        shards = json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"]
        files = [folder / name for name in sorted(set(shards.values()))]

    def ours() -> None:
        with device.stream() as stream:
            cb.load_tensors(folder, stream, into=state, progress=options.progress)
            stream.synchronize()

    def stored() -> dict[str, torch.Tensor]:
        loaded = [safetensors.torch.load_file(file, str(place)) for file in files]
        return {name: it for each in loaded for name, it in each.items() if name in state}

    def theirs() -> None:
        for name, tensor in stored().items():
            state[name].copy_(tensor)
        if device.kind == "cuda":
            torch.cuda.synchronize(place)

    def seconds(load: Callable[[], None]) -> float:
        start = time.perf_counter()
        load()
        return time.perf_counter() - start

    ours()  # over the random weights. It also brings the files into the page cache, for both.
    expected = stored()
    if wrong := [name for name, it in expected.items() if not torch.equal(it, state[name])]:
        raise SystemExit(f"{wrong[0]} differs from what safetensors loads")
    nbytes = sum(it.nbytes for it in expected.values())
    print(f"{len(expected)} tensors of {nbytes / 1e6:.0f} MB on {device.name} equal what safetensors loads")
    del expected
    for name, load in (("cudabind", ours), ("safetensors", theirs)):
        best = min(seconds(load) for _ in range(3))
        print(f"{name:12} {best * 1e3:8.1f} ms {nbytes / best / 1e9:6.1f} GB/s")


if __name__ == "__main__":
    main()
