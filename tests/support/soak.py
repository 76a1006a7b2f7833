"""Runs the soak in a process of its own."""

from support.running import ROOT, start_python


def verdict_of_soak(device, seconds, *options):
    arguments = ROOT / "tests/programs/soaking.py", "--device", device, "--seconds", seconds, *options
    with start_python(*arguments) as process:
        out, err = process.communicate(timeout=seconds + 90)
    print(out, err, sep="\n")
    [verdict] = [line for line in out.splitlines() if line.startswith(("flat", "grew"))]
    assert process.returncode == (0 if verdict == "flat" else 3)
    assert "Traceback" not in err
    return verdict
