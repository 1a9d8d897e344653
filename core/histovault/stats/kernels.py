"""The compiled inner loops of `resampling`.

Patients are sorted once. A kernel then walks along them with many replicates side by side, one in each lane,
so that the innermost loops become vector instructions. Each lane has a random generator of its own (sfc32):
a replicate depends on its seed alone, and not on the batch or thread that it falls in.
"""

import numpy as np
from numba import njit

compiled = njit(cache=True, nogil=True, error_model="numpy")


@compiled
def _draw(state: np.ndarray, step: int, limit: int, drawn: np.ndarray) -> None:
    """Give each lane its next integer below `limit`."""
    word = np.uint32  # numba widens every result, and wide lanes are half as many
    for lane in range(len(drawn)):
        a, b, c = state[0, lane], state[1, lane], state[2, lane]
        bits = word(a + b + word(step))
        state[0, lane] = b ^ word(b >> word(9))
        state[1, lane] = c + word(c << word(3))
        state[2, lane] = word(word(c << word(21)) | word(c >> word(11))) + bits
        drawn[lane] = (np.uint64(bits) * np.uint64(word(limit))) >> np.uint64(32)


@compiled
def subset_wins(
    positive: np.ndarray,
    tie_size: np.ndarray,
    blocks: np.ndarray,
    to_come: np.ndarray,
    wanted: np.ndarray,
    state: np.ndarray,
    counts: np.ndarray,
    wins: np.ndarray,
) -> None:
    """Draw random strata and count twice the pairs that their positives win.

    A patient joins a stratum with the chance (still `wanted` from their block) / (`to_come` in it), which
    gives every subset the same chance. Negatives come first among ties, and `tie_size` is the size of the
    tie that starts at a patient. `counts[0]` ends as each stratum's negatives.
    """
    strata, lanes = wins.shape
    drawn = np.empty(lanes, np.int32)
    tie_end = 0
    for patient in range(len(positive)):
        block = blocks[patient]
        _draw(state, patient, to_come[patient], drawn)
        if tie_size[patient] > 1:
            tie_end = patient + tie_size[patient]
            for stratum in range(strata):
                for lane in range(lanes):
                    counts[1, stratum, lane] = counts[0, stratum, lane]
        strictly = 1 if patient < tie_end else 0
        for stratum in range(strata):
            left, below = wanted[block, stratum], counts[0, stratum]
            if positive[patient]:
                strictly_below, won = counts[strictly, stratum], wins[stratum]
                for lane in range(lanes):
                    joins = np.int32(drawn[lane] < left[lane])
                    left[lane] -= joins
                    won[lane] += np.int32(-joins & (below[lane] + strictly_below[lane]))
            else:
                for lane in range(lanes):
                    joins = np.int32(drawn[lane] < left[lane])
                    left[lane] -= joins
                    below[lane] += joins


@compiled
def draw_subset(
    blocks: np.ndarray, to_come: np.ndarray, wanted: np.ndarray, state: np.ndarray, weights: np.ndarray
) -> None:
    """Set the weights of one random stratum to 1, and the others to 0, by the rule of `subset_wins`."""
    drawn = np.empty(weights.shape[1], np.int32)
    for patient in range(len(blocks)):
        _draw(state, patient, to_come[patient], drawn)
        left, weight = wanted[blocks[patient]], weights[patient]
        for lane in range(len(drawn)):
            joins = np.int32(drawn[lane] < left[lane])
            left[lane] -= joins
            weight[lane] = joins


@compiled
def draw_resample(state: np.ndarray, weights: np.ndarray) -> None:
    """Count how often each patient is drawn into a bootstrap resample."""
    drawn = np.empty(weights.shape[1], np.int32)
    for step in range(len(weights)):
        _draw(state, step, len(weights), drawn)
        for lane in range(len(drawn)):
            weights[drawn[lane], lane] += 1


@compiled
def _add_outliving(tree: np.ndarray, node: int, weight: np.ndarray, share: float, total: np.ndarray) -> None:
    while node > 0:
        for lane in range(len(total)):
            total[lane] += share * weight[lane] * tree[node, lane]
        node &= node - 1


@compiled
def weighted_pairs(
    rows: np.ndarray,
    asks: np.ndarray,
    nodes: np.ndarray,
    tie_size: np.ndarray,
    group_starts: np.ndarray,
    weights: np.ndarray,
    tree: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Add each group's pairs won, pairs and patients to `totals`.

    `rows` are sorted by group and score. A Fenwick tree holds the patients passed so far, at `nodes` that
    run from the longest survivors on; `asks` is the last node that outlives a patient's event, else 0.
    """
    lanes = weights.shape[1]
    for group in range(len(group_starts) - 1):
        wins, pairs, sizes = totals[0, group], totals[1, group], totals[2, group]
        for node in range(len(tree)):
            for lane in range(lanes):
                tree[node, lane] = 0
        start = group_starts[group]
        while start < group_starts[group + 1]:
            end = start + tie_size[start]
            # Asking before and after a tie is added counts its pairs half.
            share = 0.5 if end - start > 1 else 1.0
            for patient in range(start, end if share < 1 else start):
                _add_outliving(tree, asks[patient], weights[rows[patient]], share, wins)
            for patient in range(start, end):
                node, weight = nodes[patient], weights[rows[patient]]
                for lane in range(lanes):
                    sizes[lane] += weight[lane]
                while node < len(tree):
                    for lane in range(lanes):
                        tree[node, lane] += weight[lane]
                    node += node & -node
            for patient in range(start, end):
                _add_outliving(tree, asks[patient], weights[rows[patient]], share, wins)
            start = end
        for patient in range(group_starts[group], group_starts[group + 1]):
            _add_outliving(tree, asks[patient], weights[rows[patient]], 1.0, pairs)


@compiled
def hazard_weighted_pairs(ranks: np.ndarray, events: np.ndarray, hazards: np.ndarray) -> tuple[float, float]:
    """The weight of the pairs won, and of all pairs, among patients sorted from the longest survivor on.

    A pair weighs the hazard of the one who outlives the event, over the mean hazard of those at risk.
    """
    tree, total, wins, pairs = np.zeros(len(ranks) + 1), 0.0, 0.0, 0.0
    for patient in range(len(ranks)):
        if events[patient]:
            scale = (patient + 1) / (total + hazards[patient])
            pairs += scale * total
            for node in (ranks[patient], ranks[patient] + 1):  # without and with the ties
                while node > 0:
                    wins += scale * tree[node] / 2
                    node &= node - 1
        total += hazards[patient]
        node = ranks[patient] + 1
        while node < len(tree):
            tree[node] += hazards[patient]
            node += node & -node
    return wins, pairs
