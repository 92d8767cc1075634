"""The program against transformers and peft: the same steps from the same start, and each other's files.

`BACKFUSE_PROGRAM` is the program, by default this checkout's release build. `BACKFUSE_DEVICE` is its device,
by default the first GPU or the CPU. Only the tests marked `download` need a network.
"""

import json
import os
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import peft
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import BPE

PROGRAM = Path(
    os.environ.get("BACKFUSE_PROGRAM") or Path(__file__).parents[3] / "target/release/backfuse"
).resolve()
DEVICE = os.environ.get("BACKFUSE_DEVICE", "cuda" if torch.cuda.is_available() else "cpu")
PEER_DEVICE = DEVICE if DEVICE.startswith("cuda") else "cpu"

# Python's own manual is English text that every machine with these tests has.
TEXT = " ".join(" ".join(topics.values()).encode("ascii", "ignore").decode().split())
END = 1
WINDOW = 32

transformers.logging.disable_progress_bar()

TINY = {
    "vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1, "eos_token_id": END,
}  # fmt: skip
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
SLIDING = {"use_sliding_window": True, "sliding_window": 9}
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED}
YARN = {"type": "yarn", **STRETCHED}

# In transformers 4's names, and silent on much, so that each family's defaults count.
MODELS = {
    "llama": {"model_type": "llama", "tie_word_embeddings": True, "rope_scaling": LLAMA3, "rope_theta": 500},
    "qwen2": {"model_type": "qwen2", "max_window_layers": 1, "pad_token_id": ord("e"), **SLIDING},
    "qwen3": {"model_type": "qwen3", "rope_scaling": YARN, "max_position_embeddings": 256},
    "qwen3_moe": {**EXPERTS, "head_dim": 32, "norm_topk_prob": True},
    "biased_llama": {
        "model_type": "llama", "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01, "head_dim": 24,
        "rope_scaling": {"type": "linear", "factor": 3.0},
    },
    "mixed_moe": {
        **EXPERTS, **SLIDING, "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3],
        "attention_bias": True, "max_position_embeddings": 256,
        "rope_scaling": {**YARN, "beta_fast": 4.0, "attention_factor": 0.9, "truncate": False},
    },
}  # fmt: skip

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
GATE_UP, DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
DENSE = {"target_modules": ATTENTION + MLP}
SPARSE = {"target_modules": ATTENTION, "target_parameters": [GATE_UP, DOWN]}
SCHEDULE = {"warmup": 4, "decay": "cosine", "weight_decay": 0.5}


def backfuse(command, **flags):
    """What the program prints. A flag whose value is True has none."""
    arguments = [PROGRAM, command, "--device", DEVICE]
    for name, value in flags.items():
        arguments += ["--" + name.replace("_", "-")] + ([] if value is True else [str(value)])
    done = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def finetune(out, **flags):
    """Each step's loss and gradient norm."""
    backfuse("finetune", out=out, no_shuffle=True, **flags)
    entries = map(json.loads, (out / "log.jsonl").read_text().splitlines())
    return torch.tensor([[entry["loss"], entry["grad_norm"]] for entry in entries])


def evaluate(model, data, seq_len=WINDOW, **flags):
    return json.loads(backfuse("eval", model=model, data=data, seq_len=seq_len, json=True, **flags))["loss"]


def make_model(folder, settings, **saving):
    """A random checkpoint as transformers saves it, with one token for each character."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps({**TINY, **settings})))
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for vector in (weight for weight in model.parameters() if weight.ndim == 1):
            vector += 0.2 * torch.randn_like(vector)
    model.save_pretrained(folder, **saving)
    Tokenizer(BPE({chr(byte): byte for byte in range(256)}, [])).save(str(folder / "tokenizer.json"))
    return folder


def make_adapter(folder, base, deviation=0.02, **settings):
    """An adapter as peft saves it, whose B is random."""
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 12, **settings})
    model = peft.get_peft_model(load(base), config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=deviation)
    model.save_pretrained(folder)
    return folder


def make_text(path, characters):
    path.write_text(TEXT[:characters].strip())
    return path


def load(folder, adapter=None):
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(problems.values()), problems
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    return model.to(PEER_DEVICE)


def windows(model, data, length=WINDOW):
    """The inputs and the targets of a text's rows, as the program cuts them."""
    ids = torch.tensor(Tokenizer.from_file(str(model / "tokenizer.json")).encode(data.read_text()).ids)
    padding = (0, -(len(ids) - 1) % length)
    inputs, targets = (
        torch.nn.functional.pad(ids[:-1], padding),
        torch.nn.functional.pad(ids[1:], padding, value=-100),
    )
    return inputs.view(-1, length), targets.view(-1, length)


def loss(model, inputs, targets, reduction="mean"):
    logits = model(input_ids=inputs.to(PEER_DEVICE), use_cache=False).logits.float()
    return torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), targets.to(PEER_DEVICE).flatten(), reduction=reduction
    )


def train(model, rows, steps, batch, lr, warmup=0, decay=None, weight_decay=0.0, autocast=False):
    """As `finetune` above, with the optimiser and the schedules of transformers' Trainer."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in trained if weight.ndim > 1], "weight_decay": weight_decay},
        {"params": [weight for weight in trained if weight.ndim == 1], "weight_decay": 0.0},
    ]
    optimiser = torch.optim.AdamW(groups, lr=lr)
    schedule = transformers.get_scheduler(decay or "constant_with_warmup", optimiser, warmup, steps)
    log = []
    for inputs, targets in zip(*(part.split(batch)[:steps] for part in rows), strict=True):
        with torch.autocast(torch.device(PEER_DEVICE).type, torch.bfloat16, enabled=autocast):
            mean = loss(model, inputs, targets)
        mean.backward()
        log.append([mean.item(), torch.nn.utils.clip_grad_norm_(trained, 1.0).item()])
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    return torch.tensor(log)


def check_steps(folder, base, adapter=None, lr=2e-3, **schedule):
    """Trains both ways. The program's files must then give one loss everywhere, which is the peer's own."""
    data, short, out = (
        make_text(folder / "data.txt", 10_000),
        make_text(folder / "short.txt", 300),
        folder / "out",
    )
    both = {"steps": 20, "batch": 2, "lr": lr, **schedule}
    mode = {"init_adapter": adapter, "merge": True} if adapter else {"full": True}
    ours = finetune(out, model=base, data=data, seq_len=WINDOW, dtype="f32", **mode, **both)
    peer = load(base, adapter)
    theirs = train(peer, windows(base, data), **both)
    print("largest relative differences in loss and norm:", (ours / theirs - 1).abs().amax(0).tolist())
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)

    rows = windows(base, short)
    expected = evaluate(base, short, adapter=out) if adapter else evaluate(out, short)
    assert loss(peer, *rows).item() == pytest.approx(expected, rel=1e-3)
    assert loss(load(base, out) if adapter else load(out), *rows).item() == pytest.approx(expected, rel=1e-5)
    if adapter:
        assert evaluate(out / "merged", short) == pytest.approx(expected, rel=1e-5)
        assert loss(load(out / "merged"), *rows).item() == pytest.approx(expected, rel=1e-5)
        assert trained_shapes(load(base, out)) == trained_shapes(peer)


def trained_shapes(model):
    return {name: weight.shape for name, weight in model.named_parameters() if weight.requires_grad}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.full)


FAMILIES = ["llama", "qwen2", "qwen3", "qwen3_moe", slow("biased_llama"), slow("mixed_moe")]


@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_has_one_loss_in_every_form(name, tmp_path):
    data, usual = make_text(tmp_path / "data.txt", 300), make_model(tmp_path / "usual", MODELS[name])
    expected = pytest.approx(loss(load(usual), *windows(usual, data)).item(), rel=1e-5)
    assert evaluate(usual, data) == expected

    other = make_model(tmp_path / "other", MODELS[name], max_shard_size="100KB", save_original_format=False)
    (other / "config.json").write_text(json.dumps({**TINY, **MODELS[name]}))
    assert (other / "model.safetensors.index.json").exists()
    assert evaluate(other, data) == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_full_training_follows_transformers(name, tmp_path):
    check_steps(tmp_path, make_model(tmp_path / "base", MODELS[name]), **SCHEDULE)


@pytest.mark.parametrize("name", FAMILIES)
def test_lora_follows_peft(name, tmp_path):
    base = make_model(tmp_path / "base", MODELS[name])
    check_steps(
        tmp_path, base, make_adapter(tmp_path / "start", base, **(SPARSE if "moe" in name else DENSE))
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (
            "qwen2",
            {
                "target_modules": ["q_proj", "v_proj", "up_proj"],
                "layers_to_transform": [1],
                "use_rslora": True,
            },
        ),
        # peft adapts the router too, and doubles the rank of the experts' gate and up.
        ("mixed_moe", {"target_modules": "all-linear"}),
        slow("qwen3_moe", {"target_modules": [], "target_parameters": [GATE_UP]}),
        slow("qwen3_moe", {"target_modules": ["k_proj"], "target_parameters": [f"0.{GATE_UP}", DOWN]}),
    ],
)
def test_other_choices_of_layers_train_on(name, settings, tmp_path):
    base = make_model(tmp_path / "base", MODELS[name])
    check_steps(
        tmp_path, base, make_adapter(tmp_path / "start", base, **settings), **{**SCHEDULE, "decay": "linear"}
    )


def test_an_adapter_of_separate_experts_trains_on(tmp_path):
    """Under transformers 4, each expert had linear layers of its own."""
    base, start = make_model(tmp_path / "base", MODELS["qwen3_moe"]), tmp_path / "start"
    peft.LoraConfig(task_type="CAUSAL_LM", r=3, lora_alpha=9, target_modules=MLP).save_pretrained(start)
    width, inner, tensors = TINY["hidden_size"], EXPERTS["moe_intermediate_size"], {}
    for layer in range(TINY["num_hidden_layers"]):
        for expert in range(EXPERTS["num_experts"]):
            for part, (outputs, inputs) in zip(
                MLP, [(inner, width), (inner, width), (width, inner)], strict=True
            ):
                module = f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{part}"
                tensors[f"{module}.lora_A.weight"] = 0.1 * torch.randn(3, inputs)
                tensors[f"{module}.lora_B.weight"] = 0.1 * torch.randn(outputs, 3)
    save_file(tensors, start / "adapter_model.safetensors")
    check_steps(tmp_path, base, start)


@pytest.mark.parametrize("name", ["llama", "mixed_moe"])
def test_peft_loads_a_new_adapter_that_was_trained_in_bf16(name, tmp_path):
    base, data, out = (
        make_model(tmp_path / "base", MODELS[name]),
        make_text(tmp_path / "data.txt", 300),
        tmp_path / "out",
    )
    finetune(out, model=base, data=data, seq_len=WINDOW, lr=1e-2, steps=8)
    expected = evaluate(base, data, adapter=out)
    assert expected < evaluate(base, data) - 0.5
    assert loss(load(base, out), *windows(base, data)).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", FAMILIES)
def test_packed_examples_give_the_loss_and_gradient_that_they_give_apart(name, tmp_path):
    base, data = make_model(tmp_path / "base", MODELS[name]), tmp_path / "data.jsonl"
    pairs = [(TEXT[at * 50 :][: 1 + at % 5], TEXT[at * 70 :][: 2 + at * 7 % 23]) for at in range(14)]
    data.write_text(
        "".join(json.dumps({"prompt": prompt, "completion": rest}) + "\n" for prompt, rest in pairs)
    )
    peer, sums = load(base), []
    for prompt, completion in pairs:
        ids = torch.tensor([[*(prompt + completion).encode(), END]])
        targets = ids[:, 1:].clone()
        targets[:, : len(prompt) - 1] = -100
        sums.append(loss(peer, ids[:, :-1], targets, reduction="sum"))
    mean = sum(sums) / sum(len(completion) + 1 for _, completion in pairs)
    mean.backward()
    norm = torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)

    assert evaluate(base, data, seq_len=64) == pytest.approx(mean.item(), rel=1e-5)
    ours = finetune(
        tmp_path / "out", model=base, data=data, seq_len=64, batch=len(pairs), steps=1, full=True, dtype="f32"
    )
    assert ours[0].tolist() == pytest.approx([mean.item(), norm.item()], rel=1e-4)


@pytest.mark.full
@pytest.mark.download
@pytest.mark.parametrize("lora", [True, False])
def test_smollm2_follows_transformers(lora, tmp_path):
    base = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "*.safetensors"]))
    adapter = make_adapter(tmp_path / "start", base, deviation=0.005, **DENSE) if lora else None
    check_steps(tmp_path, base, adapter, lr=5e-4 if lora else 2e-5)


LARGER = {
    "vocab_size": 1024, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 4,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128, "initializer_range": 0.02,
}  # fmt: skip


@pytest.mark.skipif(PEER_DEVICE == "cpu", reason="takes a GPU")
@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_200_steps_in_bf16_follow_transformers_under_autocast(family, lora, tmp_path, length=256):
    experts = {
        **EXPERTS,
        "num_experts": 16,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 256,
        "norm_topk_prob": True,
    }
    sparse = family == "qwen3_moe"
    base = make_model(tmp_path / "base", {**(experts if sparse else {"model_type": family}), **LARGER})
    # As in published checkpoints, the weights start as numbers that bf16 holds.
    load(base).bfloat16().save_pretrained(base)
    adapter = (
        make_adapter(tmp_path / "start", base, 0.0, r=16, lora_alpha=32, **(SPARSE if sparse else DENSE))
        if lora
        else None
    )
    data = make_text(tmp_path / "data.txt", len(TEXT))
    both = {"steps": 200, "batch": 4, "lr": 2e-4 if lora else 5e-5, "warmup": 10, "decay": "cosine"}
    mode = {"init_adapter": adapter} if lora else {"full": True}
    ours = finetune(tmp_path / "out", model=base, data=data, seq_len=length, dtype="bf16", **mode, **both)[
        :, 0
    ]
    theirs = train(load(base, adapter), windows(base, data, length), autocast=True, **both)[:, 0]
    first, last, gap = theirs[0].item(), theirs[-10:].mean().item(), (ours - theirs).abs()
    print(f"{family}, {lora=}: the loss falls from {first:.3f} to {last:.3f}")
    print(f"the difference is {gap.mean():.5f} on average, and {gap.max():.5f} at most")
    assert first - last >= 2
    assert gap.mean() < 0.01
