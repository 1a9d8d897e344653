"""CHIEF's slide branch: supervised contrast against a memory bank for each organ."""

import torch
from torch import Tensor
from torch.nn import functional


class MemoryBanks:
    """The latest training patients of each organ. They serve training only, and are not saved."""

    def __init__(self, size: int, temperature: float) -> None:
        self.size, self.temperature = size, temperature
        self.banks: dict[int, tuple[Tensor, Tensor]] = {}

    def contrast(self, vectors: Tensor, labels: Tensor, organs: Tensor) -> Tensor:
        """Draw each vector to its organ's remembered ones of the same labels; then remember it too."""
        vectors = functional.normalize(vectors.float())
        total = vectors.new_zeros(())
        for organ in organs.unique().tolist():
            own_vectors, own_labels = vectors[organs == organ], labels[organs == organ]
            bank_vectors, bank_labels = self.banks.get(organ, (vectors[:0].detach(), labels[:0]))
            similarity = (own_vectors @ bank_vectors.T).float() / self.temperature
            total = total + _supervised_contrast(similarity, own_labels[:, None] - bank_labels)
            self.banks[organ] = (
                torch.cat([own_vectors.detach(), bank_vectors])[: self.size],
                torch.cat([own_labels, bank_labels])[: self.size],
            )
        return total / len(vectors)


def _supervised_contrast(similarity: Tensor, label_differences: Tensor) -> Tensor:
    """Khosla et al. 2020, summed over rows. A pair with no label known on both sides is left out."""
    comparable = ~label_differences.isnan().all(-1)
    alike = comparable & (label_differences.nan_to_num() == 0).all(-1)
    log_shares = similarity.masked_fill(~comparable, -1e4).log_softmax(1)
    return -((log_shares * alike).sum(1) / alike.sum(1).clamp(min=1)).sum()
