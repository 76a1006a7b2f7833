from functools import partialmethod

import cudabind as cb
import cupy_model


def test_the_cupy_sample_learns_the_same_with_and_without_graphs(capsys, monkeypatch):
    monkeypatch.setattr(cb.Stream, "capture", partialmethod(cb.Stream.capture, strict=True))
    outputs = []
    for graphs in (True, False):
        cupy_model.main(graphs)
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]
    assert float(outputs[0].split()[-1]) > 0.95
