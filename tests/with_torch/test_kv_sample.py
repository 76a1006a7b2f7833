import kv_offload


def test_the_sample_swaps_blocks_and_checks_them(device, capsys):
    kv_offload.main(["--device", device.kind, "--layers", "2", "--blocks", "16", "--swapped", "5"])
    heading, *ways = capsys.readouterr().out.splitlines()
    assert "pieces of 16 KiB" in heading
    assert [line.endswith("every byte is right") for line in ways] == [True] * 3
