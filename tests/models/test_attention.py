import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from headrace.models.attention import MOST_TOKENS, UnfusedAttention


@pytest.mark.parametrize(
    ("tokens", "options", "is_fused"),
    [
        (7, {}, False),
        (7, {"scale": 0.3, "attn_mask": None, "dropout_p": 0.0, "is_causal": False}, False),
        (7, {"is_causal": True}, True),
        (7, {"attn_mask": torch.eye(7, dtype=torch.bool)}, True),
        (MOST_TOKENS + 1, {}, True),
    ],
)
def test_it_equals_torchs_and_takes_only_plain_short_sequences(tokens, options, is_fused):
    inputs = torch.randn(3, 1, 2, tokens, 8, generator=torch.manual_seed(0), requires_grad=True)
    parts = inputs.unbind()
    with UnfusedAttention():
        found = scaled_dot_product_attention(*parts, **options)
    expected = scaled_dot_product_attention(*parts, **options)
    torch.testing.assert_close(found, expected)
    assert (found.grad_fn.name() == expected.grad_fn.name()) == is_fused
