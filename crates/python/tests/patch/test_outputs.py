"""What a patched model returns, and the loss's arguments."""

import pytest
import tiny
import torch


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_logits_come_back_except_in_training_with_labels(family, device):
    plain, patched = tiny.pair(family, device)
    batch = tiny.padded(device)
    logits = plain(**batch).logits
    assert patched(**batch).logits is None
    tiny.assert_near(patched(batch["input_ids"], batch["attention_mask"]).logits, logits)
    tiny.assert_near(patched(**batch, return_dict=False)[1], logits)
    tiny.assert_near(tiny.patched_copy(plain, leave=["loss"])(**batch).logits, logits)
    tiny.assert_near(patched.eval()(**batch).logits, logits)
    tiny.assert_same_step(plain, patched, batch)


@pytest.mark.parametrize("count", [11, torch.tensor(11)])
def test_num_items_in_batch_divides_the_sum(count, device):
    batch = tiny.padded(device) | {"num_items_in_batch": count}
    assert tiny.assert_same_step(*tiny.pair("llama", device), batch)["linear_cross_entropy"] == 1


def test_shifted_labels_and_an_ignored_class_are_used(device):
    batch = tiny.text(device) | {"shift_labels": torch.randint(3, (3, 14)).to(device), "ignore_index": 1}
    assert tiny.assert_same_step(*tiny.pair("llama", device), batch)["linear_cross_entropy"] == 1


@pytest.mark.parametrize("keep", [4, torch.tensor([0, 2, 3, 9])])
def test_logits_to_keep_selects_what_the_labels_meet(keep, device):
    batch = tiny.text(device)
    batch |= {"labels": batch["labels"][:, :4].contiguous(), "logits_to_keep": keep}
    assert tiny.assert_same_step(*tiny.pair("llama", device), batch)["sdpa"] == 2


def test_a_loss_function_set_later_is_used(device):
    plain, patched = tiny.pair("llama", device)
    plain.loss_function = patched.loss_function = lambda logits, **_: logits.square().mean()
    assert "linear_cross_entropy" not in tiny.assert_same_step(plain, patched, tiny.text(device))


def test_hidden_states_and_attention_weights_are_recorded(device):
    batch = tiny.text(device) | {"output_hidden_states": True, "output_attentions": True}
    theirs, ours = (model(**batch) for model in tiny.pair("qwen3", device, attn_implementation="eager"))
    tiny.assert_near(torch.stack(ours.hidden_states), torch.stack(theirs.hidden_states))
    tiny.assert_near(torch.stack(ours.attentions), torch.stack(theirs.attentions))
