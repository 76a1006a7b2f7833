"""Fine-tunes a pretrained Hugging Face language model on the lines of a text file.

Ctrl-C writes a snapshot, and the same command goes on from it. Under torchrun, each process is a rank.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader, DistributedSampler
from tqdm import tqdm

import cudabind as cb
from command_line import choose_devices, positive
from cudabind import train
from cudabind.torch import TorchModel, TorchOptimizer

HELD_OUT = 10  # one line in so many
Examples = list[dict[str, list[int]]]


def read_lines(path: Path) -> list[str]:
    raw = path.expanduser().read_bytes()
    encoding = "utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    lines = [line.strip() for line in raw.decode(encoding).splitlines() if line.strip()]
    if len(lines) < HELD_OUT:
        raise ValueError(f"{path} has {len(lines)} lines of text, and needs at least {HELD_OUT}")
    return lines


def split(tokenizer: Any, lines: list[str], max_length: int) -> tuple[Examples, Examples]:
    """For training and for evaluation."""
    examples = [
        {"input_ids": ids} for ids in tokenizer(lines, truncation=True, max_length=max_length).input_ids
    ]
    return [each for at, each in enumerate(examples) if at % HELD_OUT], examples[::HELD_OUT]


def load_tokenizer(name: str) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def load_model(name: str, dtype: str) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    model.config.use_cache = False
    return model.train()


def collator(tokenizer: Any) -> Any:
    # Few widths, so that each comes often enough to be replayed.
    return transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False, pad_to_multiple_of=8)


def fine_tune(args: argparse.Namespace) -> None:
    lines, tokenizer = read_lines(args.text), load_tokenizer(args.model)
    training, held_out = split(tokenizer, lines, args.max_length)

    def batches(worker: train.Worker) -> Any:
        sampler = DistributedSampler(training, worker.size, worker.rank, seed=args.seed)
        return DataLoader(training, args.batch_size, sampler=sampler, collate_fn=collator(tokenizer))

    def tests(worker: train.Worker) -> Any:
        return DataLoader(
            held_out[worker.rank :: worker.size], args.batch_size, collate_fn=collator(tokenizer)
        )

    def build(worker: train.Worker) -> TorchModel:
        return TorchModel(load_model(args.model, args.dtype), None, worker.stream, seed=worker.seed)

    optimizer = TorchOptimizer(
        lambda model: torch.optim.AdamW(model.parameters(), args.lr),
        lambda adamw: transformers.get_linear_schedule_with_warmup(adamw, args.steps // 10, args.steps),
        clip_norm=1.0,
    )
    snapshots = train.Snapshots(args.out / "snapshots", args.every, keep=1, resume=True)
    callbacks = [train.Progress(), train.Log(args.every, write=tqdm.write), snapshots]
    # Under a launcher, each process takes the GPU of its local rank.
    on_gpus = cb.Comm.launched() and args.device in (None, "cuda") and cb.devices()
    with train.fit(
        build, batches, optimizer, on_gpus or choose_devices(args.device, 1), workers=1, max_iter=args.steps,
        test=tests, test_every=args.every, callbacks=callbacks, seed=args.seed, average_loss=20,
    ) as fitted:  # fmt: skip
        module = fitted.model.module
    if fitted.rank == 0:
        module.config.use_cache = True
        module.save_pretrained(args.out)
        tokenizer.save_pretrained(args.out)
        print(f"saved to {args.out} after {fitted.iteration} steps")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="a causal language model's name or folder, such as distilbert/distilgpt2")
    add("text", type=Path, help="a text file with an example on each line; every tenth is held out")
    add("--out", type=lambda it: Path(it).expanduser(), default="finetuned", metavar="DIR")
    add("--steps", type=positive, default=1000, metavar="N")
    add("--every", type=positive, default=250, metavar="N", help="steps between evaluations and snapshots")
    add("--batch-size", type=positive, default=16, metavar="N", help="lines a step, on each rank")
    add("--max-length", type=positive, default=128, metavar="N", help="tokens of a line that are kept")
    add("--lr", type=float, default=5e-5)
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    add("--device", help="cuda, host, or one device such as cuda:1 (default: cuda if present)")
    add("--seed", type=int, default=0)
    try:
        fine_tune(parser.parse_args(argv))
    except KeyboardInterrupt:
        sys.exit("stopped: run the same command again to go on")
    except (OSError, ValueError, cb.SnapshotError, cb.Unavailable) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
