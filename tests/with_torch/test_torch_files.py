"""Checkpoints that transformers writes, against what the safetensors package loads."""

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers

import cudabind as cb
import load_model


def place_of(device):
    return str(device) if device.kind == "cuda" else "cpu"


def small_llama(dtype):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=100, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sharded_checkpoint_goes_into_a_model_and_to_torch_without_a_copy(
    device, stream, tmp_path, capsys, dtype
):
    (original := small_llama(dtype)).save_pretrained(tmp_path, max_shard_size="12KB")
    shards = list(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    theirs = {name: it for shard in shards for name, it in safetensors.torch.load_file(shard).items()}
    ours = cb.load_tensors(tmp_path, stream)
    assert ours.keys() == theirs.keys()
    for name, buffer in ours.items():
        assert (tensor := torch.from_dlpack(buffer)).data_ptr() == buffer.ptr
        assert torch.equal(tensor.cpu(), theirs[name])
    model = small_llama(dtype).to(place_of(device))
    cb.load_tensors(tmp_path, stream, into=model.state_dict())
    stream.synchronize()
    assert all(torch.equal(it.cpu(), original.state_dict()[name]) for name, it in model.state_dict().items())
    load_model.main([str(tmp_path), "--device", device.kind])
    assert f"{len(theirs)} tensors" in capsys.readouterr().out


def test_a_state_dict_is_saved_for_safetensors(device, stream, tmp_path):
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16))
    state = module.to(place_of(device), torch.bfloat16, memory_format=torch.channels_last).state_dict()
    state |= {"tied": state["0.weight"], "small": state["0.bias"].to(torch.float8_e4m3fnuz)}
    cb.save_tensors(tmp_path / "file", state, stream, {"format": "pt"}).result(60)
    loaded = safetensors.torch.load_file(tmp_path / "file")
    assert {name: (it.dtype, it.tolist()) for name, it in loaded.items()} == {
        name: (it.dtype, it.tolist()) for name, it in state.items()
    }


@pytest.mark.only("host")  # it is downloaded
@pytest.mark.timeout(300)
def test_distilgpt2_equals_what_safetensors_loads(stream):
    path = huggingface_hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    ours, theirs = cb.load_tensors(path, stream), safetensors.torch.load_file(path)
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(torch.from_dlpack(it), theirs[name]) for name, it in ours.items())
