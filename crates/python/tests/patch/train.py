"""Trains a model under the Trainer, unpatched and patched. As a script, it is one of two processes."""

import copy
import sys
import tempfile

import tiny
import torch
import transformers as hf

import backfuse

SENTENCES = [
    "The capital of France is Paris.",
    "Water boils at one hundred degrees, and freezes at zero.",
    "A gradient points uphill.",
    "Every even number above two seems to be the sum of two primes.",
]


def load(name):
    """The model, and rows of tokens."""
    torch.manual_seed(0)
    if name == "tiny":
        return tiny.build("qwen3", "cpu"), [torch.randint(2, 90, (size,)) for size in (4, 14, 7, 11)]
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    rows = [torch.tensor(tokenizer(sentence).input_ids) for sentence in SENTENCES]
    return hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), rows


def collate(rows):
    fills = {"input_ids": 0, "attention_mask": 0, "labels": -100}
    pad = torch.nn.utils.rnn.pad_sequence
    return {name: pad([row[name] for row in rows], True, fill) for name, fill in fills.items()}


def train(model, rows, on_cpu, **settings):
    """Each step's loss and gradient norm, and the logits of an evaluation after them."""
    data = [{"input_ids": row, "attention_mask": torch.ones_like(row), "labels": row} for row in 2 * rows]
    with tempfile.TemporaryDirectory() as folder:
        arguments = hf.TrainingArguments(
            folder,
            use_cpu=on_cpu,
            max_steps=3,
            per_device_train_batch_size=2,
            # Micro-batches differ in their tokens, so a wrong divisor shows.
            gradient_accumulation_steps=2,
            optim="sgd",
            learning_rate=0.05,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **settings,
        )
        trainer = hf.Trainer(model, arguments, collate, data)
        assert trainer.model_accepts_loss_kwargs
        trainer.train()
        steps = [(step["loss"], step["grad_norm"]) for step in trainer.state.log_history if "loss" in step]
        return torch.tensor(steps), torch.tensor(trainer.predict(data[:4]).predictions)


def assert_trains_alike(name, on_cpu, **settings):
    plain, rows = load(name)
    patched, fused = copy.deepcopy(plain), []
    assert not backfuse.patch(patched).left
    patched.register_forward_hook(lambda _model, _inputs, output: fused.append(tiny.nodes(output.loss)))
    (theirs, their_logits), (ours, our_logits) = (
        train(each, rows, on_cpu, **settings) for each in (plain, patched)
    )
    assert fused[0].keys() >= {"rms_norm", "sdpa", "glu_linear", "linear_cross_entropy"}
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)
    assert ours[-1, 0] < ours[0, 0]
    tiny.assert_near(our_logits, their_logits)


def assert_shards_alike():
    """Under FSDP, a layer has whole weights only during its own call."""
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    plain, patched = tiny.pair("qwen3", "cpu", tie_word_embeddings=False)
    mesh, batch = torch.distributed.device_mesh.init_device_mesh("cpu", (2,)), tiny.padded("cpu")
    late = copy.deepcopy(plain)
    theirs = tiny.gradients(plain, plain(**batch).loss)
    for model in (patched, late):
        for unit in (*model.model.layers, model.lm_head, model):
            fully_shard(unit, mesh=mesh)
        assert not backfuse.patch(model).left
        loss = model(**batch).loss
        assert tiny.nodes(loss).keys() >= {"rms_norm_rope", "sdpa", "glu_linear", "cross_entropy"}
        for name, ours in tiny.gradients(model, loss).items():
            tiny.assert_near(ours.full_tensor(), theirs[name], name)


if __name__ == "__main__":
    assert_trains_alike(sys.argv[1], on_cpu=True, ddp_backend="gloo")
    assert torch.distributed.get_world_size() == 2
    assert_shards_alike()
    torch.distributed.destroy_process_group()
