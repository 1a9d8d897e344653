import torch
from torch.nn import functional

from histovault.plugin import Bags, CheckOptions, ModelShape, conformance_checks
from histovault.plugin.catalogue import Catalogue
from histovault_plugins.aggregators import nystrom


def network():
    torch.manual_seed(0)
    spec = Catalogue().aggregator("transmil")
    return spec.build(ModelShape(8, 2), {**spec.settings, "hidden": 16, "landmarks": 16}).eval()


def test_nystrom_attention_is_the_formula_of_its_paper(monkeypatch):
    monkeypatch.setattr(nystrom, "INVERSE_STEPS", 25)
    torch.manual_seed(0)
    query, key, value = (torch.randn(3, 1, 2, 4, 1, 8) + torch.randn(3, 1, 2, 4, 10, 8)).flatten(3, 4)

    def kernel(left, right):
        return (left @ right.mT / 8**0.5).softmax(-1)

    query_marks, key_marks = (part.unflatten(2, (4, 10)).mean(3) for part in (query, key))
    inverse = torch.linalg.pinv(kernel(query_marks, key_marks))
    expected = kernel(query, key_marks) @ inverse @ kernel(query_marks, key) @ value
    found = nystrom.attend(query, key, value, torch.ones(1, 40, dtype=bool), 4)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_nystrom_attention_is_near_exact_attention_where_neighbours_are_alike():
    torch.manual_seed(0)
    regions = torch.randn(3, 1, 2, 16, 8).repeat_interleave(20, 3)
    query, key, value = regions + 0.05 * torch.randn_like(regions)
    found = nystrom.attend(query, key, value, torch.ones(1, 320, dtype=bool), 16)
    exact = functional.scaled_dot_product_attention(query, key, value)
    assert (found - exact).norm() < 0.2 * exact.norm()


def test_the_contract_holds_where_exact_and_approximate_bags_share_a_batch():
    options = CheckOptions({"hidden": 16, "landmarks": 4})
    for check in conformance_checks(Catalogue().aggregator("transmil"), options):
        if "worker" not in str(check):
            check()


def test_the_position_code_is_three_convolutions_on_the_folded_bag():
    position = network().position
    tiles = torch.randn(1, 23, 16)
    grid = functional.pad(tiles, (0, 0, 0, 2)).mT.unflatten(2, (5, 5))
    expected = grid + sum(
        functional.conv2d(grid, each, padding="same", groups=16) for each in position.kernels
    )
    torch.testing.assert_close(position(tiles, torch.ones(1, 23, dtype=bool)), expected.flatten(2).mT[:, :23])


def test_with_coordinates_the_stored_order_does_not_matter():
    model, place, order = network(), torch.arange(60)[None], torch.randperm(60)
    parts = (
        torch.randn(1, 60, 8),
        place >= 0,
        torch.stack([place % 6, place // 6 % 5], -1) * 128.0,
        place // 30,
    )
    stored, shuffled = model(Bags(*parts)), model(Bags(*(part[:, order] for part in parts)))
    torch.testing.assert_close(shuffled.logits, stored.logits)
    torch.testing.assert_close(shuffled.tile_scores, stored.tile_scores[:, order])
