"""Trains a torch model behind a DataLoader, and then, with the same loop, behind a Prefetcher."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from numpy.typing import NDArray

import cudabind as cb
from cudabind import train
from digit_data import bundled_digits

Epoch = Callable[[], Iterable[tuple[Any, ...]]]


def with_dataloader(images: NDArray[Any], labels: NDArray[Any], device: str) -> Epoch:
    dataset = torch.utils.data.TensorDataset(torch.from_numpy(images), torch.from_numpy(labels))
    loader = torch.utils.data.DataLoader(dataset, 64, shuffle=True)
    return lambda: ((x.to(device), y.to(device)) for x, y in loader)


def with_prefetcher(images: NDArray[Any], labels: NDArray[Any], device: str) -> Epoch:
    stream = (
        cb.Device("cuda").wrap_stream(torch.cuda.current_stream())
        if device == "cuda"
        else cb.Device("host").stream()
    )
    source = train.ArraySource((images, labels), 64, shuffle=True)
    return train.Prefetcher(source, stream, wrap=torch.from_dlpack).epoch


def fit(epoch: Epoch, device: str) -> Any:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)).to(
        device
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(20):
        for x, y in epoch():
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    return model.cpu()


def main(device: str) -> None:
    training, test = bundled_digits()
    for feed in (with_dataloader, with_prefetcher):
        model = fit(feed(training.images, training.labels.astype("int64"), device), device)
        guesses = model(torch.from_numpy(test.images)).argmax(1).numpy()
        print(f"{feed.__name__}: test accuracy {(guesses == test.labels).mean():.4f}")


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
