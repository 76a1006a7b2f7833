"""samples/finetune_text.py, against torch's own loop."""

import itertools
import os
import signal

import pytest
import tokenizers
import torch
import transformers
from torch.utils.data import DataLoader, DistributedSampler

import finetune_text
from cudabind import train
from support.launching import lines_of, torchrun
from support.running import ROOT

WORDS = "the a cat dog bird sat ran flew on under over mat tree house and then slept".split()  # noqa: SIM905
LINES = [
    " ".join(WORDS[(line * 7 + at * at) % len(WORDS)] for at in range(3 + line % 17)) for line in range(45)
]


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "lines.txt").write_text("\n".join(LINES))
    return path


@pytest.fixture
def tiny(tmp_path):
    """A folder with a model that is built from a config, and has no dropout."""
    vocabulary = {word: number for number, word in enumerate(["<end>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(
        tmp_path / "tiny"
    )
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(vocabulary), tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "tiny")
    return str(tmp_path / "tiny")


def by_torch(name, place, steps, batch_size, lr):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    rows = [tokenizer(line) for at, line in enumerate(LINES) if at % 10]
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False, pad_to_multiple_of=8)
    sampler = DistributedSampler(rows, 1, 0)
    batches = []
    for epoch in range(steps):
        sampler.set_epoch(epoch)
        batches += DataLoader(rows, batch_size, sampler=sampler, collate_fn=collate)
    model = transformers.AutoModelForCausalLM.from_pretrained(name).to(place).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    torch.manual_seed(0)
    for batch in itertools.islice(batches, steps):
        optimizer.zero_grad()
        model(**batch.to(place)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return model.cpu()


def assert_trained_as(folder, expected, name):
    """Adam magnifies rounding in gradients that are nearly zero, so it goes by the whole update's length."""
    trained, start = (transformers.AutoModelForCausalLM.from_pretrained(each) for each in (folder, name))
    squares = torch.zeros(2)
    for ours, theirs, before in zip(*(each.parameters() for each in (trained, expected, start)), strict=True):
        squares += torch.stack([(ours - theirs).square().sum(), (theirs - before).square().sum()]).detach()
    assert (squares[0] / squares[1]).sqrt() < 0.01


def arguments(name, text, out, device, steps, batch_size, lr):
    flags = {
        "out": out,
        "steps": steps,
        "batch-size": batch_size,
        "lr": lr,
        "device": device.kind,
        "every": 7,
    }
    return [name, str(text), *(f"--{flag}={value}" for flag, value in flags.items())]


@pytest.mark.only("host")  # it is downloaded
@pytest.mark.timeout(300)
def test_distilgpt2_trains_as_in_torchs_loop(device, text, tmp_path, capsys):
    name = "distilbert/distilgpt2"
    finetune_text.main(arguments(name, text, tmp_path / "out", device, 3, 4, 1e-4))
    assert "iteration 3: evaluated loss" in capsys.readouterr().out
    assert_trained_as(tmp_path / "out", by_torch(name, "cpu", 3, 4, 1e-4), name)


@pytest.mark.usefixtures("traced_early")
def test_it_goes_on_after_ctrl_c(device, place, tiny, text, tmp_path, monkeypatch):
    def interrupt(self, solver, result):
        if result.iteration == 3 and not stopped:
            stopped.append(os.kill(os.getpid(), signal.SIGINT))
            while not solver.stopping:
                os.sched_yield()

    stopped, argv = [], arguments(tiny, text, tmp_path / "out", device, 40, 4, 1e-2)
    monkeypatch.setattr(train.Log, "on_result", interrupt)
    with pytest.raises(SystemExit, match="run the same command again"):
        finetune_text.main(argv)
    [snapshot] = (tmp_path / "out/snapshots").glob("*.safetensors")
    assert 3 < train.Snapshot.read(snapshot).iteration < 40
    finetune_text.main(argv)
    assert_trained_as(tmp_path / "out", by_torch(tiny, place, 40, 4, 1e-2), tiny)


@pytest.mark.only("cuda")  # host devices join from threads alone
def test_two_ranks_under_torchrun_train_as_one_does_on_both_batches(device, tiny, text, tmp_path):
    argv = arguments(tiny, text, tmp_path / "out", device, 12, 2, 1e-2)
    assert lines_of(torchrun(2), ROOT / "samples/finetune_text.py", *argv)[-1].endswith("after 12 steps")
    assert_trained_as(tmp_path / "out", by_torch(tiny, "cuda", 12, 4, 1e-2), tiny)


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", " \n\n")])
def test_a_file_as_people_save_it_gives_the_same_lines(tmp_path, encoding, end):
    (path := tmp_path / "saved.txt").write_bytes((end.join(LINES) + end).encode(encoding))
    assert finetune_text.read_lines(path) == LINES


def test_too_short_a_file_is_refused(tmp_path):
    (path := tmp_path / "short.txt").write_text("one line")
    with pytest.raises(SystemExit, match="has 1 lines of text, and needs at least 10"):
        finetune_text.main(["any", str(path)])
