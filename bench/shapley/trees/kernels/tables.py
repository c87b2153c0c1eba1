"""Values against any number of background rows, looked up in tables that are made once.

A tree is a constant plus one term for each split: a step, which counts where the split's left
child is reached. Take the players on the path to that child, and let q(T) be the share of the
background that meets the conditions of all the players in T. A row that fails the players in A
reaches the child if the absent players T hold all of A, and then with probability q(T). So

    the value of player i = step · (Σ over T ⊇ A of a(T) q(T) − Σ over T ⊇ A + i of b(T) q(T)),

where a is the Shapley weight of a present player, and b is that plus the weight of an absent one.
A split's table holds both sums for each A. Sets of players are the bits of their slots.

A pair's interaction is alike, with sums over T ⊇ A, A + i, A + j and A + i + j.
"""

import numpy as np
from numba import uint32, uint64

from .bits import count_ones, lowest_one
from .compiling import compiled, inlined
from .edges import pair_weights, takes

WORD = 64
STRIDE = 8
ONE = np.uint64(1)
BLOCK = 512  # rows whose sums stay in the processor's cache


@compiled
def add_counts(
    edges: np.ndarray,
    spans: np.ndarray,
    starts: np.ndarray,
    deepest: int,
    widest: int,
    split_of: np.ndarray,
    bits: np.ndarray,
    count: int,
    tables: np.ndarray,
) -> None:
    """Add to `tables[:, 0]` how many of `count` rows meet each set T at each of the trees' splits.

    starts: where each tree's tables begin. They follow each other in the order of its edges.
    bits: what `going_left` gave for those rows. split_of: each left edge's place there.
    """
    words = uint64(bits.shape[1])
    # By depth on the current path, with rows as bits:
    splits = np.empty(deepest + 1, np.int64)
    meets = np.empty((deepest + 1, words), np.uint64)  # the conditions so far of the edge's player
    depths = np.zeros((deepest + 1, widest), np.int64)  # of each slot's latest edge
    counts = np.empty((deepest + 1, 1 << widest))  # by set
    lefts = np.empty((deepest + 1, 1 << widest))  # those of the left edge at this depth
    # By size: the rows that meet the latest set. That of one size less lacks its lowest player.
    joint = np.empty((widest + 1, words), np.uint64)
    meets[0] = 0
    for row in range(uint64(count)):
        _set_bit(meets, 0, row, True)
    counts[0, 0], joint[0] = count, meets[0]

    for tree in range(len(spans)):
        start = starts[tree]
        for at in range(spans[tree, 0], spans[tree, 1]):
            edge = edges[at]
            if edge.leaf and not edge.left:
                continue
            depth, own, size = edge.depth, 1 << edge.slot, 1 << edge.width
            depths[depth] = depths[depth - 1]
            depths[depth, edge.slot] = depth
            if edge.left:
                splits[depth] = split_of[at]
            flipped = uint64(0) if edge.left else ~uint64(0)
            here, before, went_left = meets[depth], meets[edge.earlier], bits[splits[depth]]
            for word in range(words):
                here[word] = before[word] & (went_left[word] ^ flipped)

            # Only a left edge's sets with its own player need counting. The rest follow.
            for subset in range(size):
                if not subset & own:
                    counts[depth, subset] = counts[depth - 1, subset]
                elif not edge.left:
                    above = counts[depth - 1, subset if edge.earlier else subset - own]
                    counts[depth, subset] = above - lefts[depth, subset]
                else:
                    others, held = subset - own, uint64(count_ones(subset))
                    lowest = uint64(depths[depth, lowest_one(others)] if others else depth)
                    met = 0
                    for word in range(words):
                        joint[held, word] = joint[held - ONE, word] & meets[lowest, word]
                        met += count_ones(joint[held, word])
                    counts[depth, subset] = met
            if edge.left:
                for subset in range(size):
                    lefts[depth, subset] = counts[depth, subset]
                    tables[start + subset, 0] += counts[depth, subset]
                start += size


@compiled
def going_left(splits: np.ndarray, sets: np.ndarray, others: np.ndarray) -> np.ndarray:
    """(splits, words): which of `others` take each of these left edges, as bits.

    splits: sorted by column, and then by threshold.
    """
    bits = np.zeros((len(splits), -(-others.shape[1] // WORD)), np.uint64)
    first = 0
    while first < len(splits):
        edge, last = splits[first], first + 1
        numbers = others[edge.column]
        if edge.set_words:
            for row in range(uint64(len(numbers))):
                _set_bit(bits, first, row, takes(edge, sets, numbers[row]))
        else:
            while last < len(splits):
                if splits[last].column != edge.column or splits[last].set_words:
                    break
                last += 1
            _fill_by_thresholds(splits[first:last], numbers, bits[first:last])
        first = last
    return bits


@compiled
def _fill_by_thresholds(splits: np.ndarray, numbers: np.ndarray, bits: np.ndarray) -> None:
    """A row goes left at the first threshold that it does not exceed, and at all that follow."""
    count = uint64(len(numbers))
    thresholds = np.full(len(splits) + STRIDE, np.inf)
    for at in range(len(splits)):
        thresholds[at] = splits[at].threshold
    # Counting the exceeded ones, first in strides, has none of a binary search's branches.
    starts, missing = np.zeros(count, np.uint64), np.zeros((1, bits.shape[1]), np.uint64)
    for at in range(STRIDE - 1, len(splits), STRIDE):
        threshold = thresholds[at]
        for row in range(count):
            starts[row] += uint64(STRIDE) * uint64(numbers[row] > threshold)
    for row in range(count):
        number, place = numbers[row], starts[row]
        for at in range(STRIDE - 1):
            place += uint64(number > thresholds[starts[row] + uint64(at)])
        if np.isnan(number):
            _set_bit(missing, 0, row, True)
        elif place < len(splits):
            _set_bit(bits, place, row, True)
    for at in range(1, len(splits)):
        for word in range(bits.shape[1]):
            bits[at, word] |= bits[at - 1, word]
    for at in range(len(splits)):
        if splits[at].missing_left:
            for word in range(bits.shape[1]):
                bits[at, word] |= missing[0, word]


@compiled
def _set_bit(bits: np.ndarray, line: int, row: int, value: bool) -> None:
    bits[line, row // uint64(WORD)] |= uint64(value) << row % uint64(WORD)


@compiled
def finish(
    edges: np.ndarray,
    spans: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    count: int,
    tables: np.ndarray,
    reached: np.ndarray,
) -> None:
    """Turn the counts over `count` rows into the sums. `reached` gets each left edge's share."""
    for tree in range(len(spans)):
        start = starts[tree]
        for at in range(spans[tree, 0], spans[tree, 1]):
            if not edges[at].left:
                continue
            width = edges[at].width
            table = tables[start : start + (1 << width)]
            start += len(table)
            reached[at] = table[-1, 0] / count
            for subset in range(len(table)):
                absent = count_ones(subset)
                share, present = table[subset, 0] / count, width - absent
                table[subset, 0] = share * weights[present, absent]
                table[subset, 1] = share * (weights[present, absent] + weights[absent, present])
            _sum_supersets(table[:, 0], 1.0)
            _sum_supersets(table[:, 1], 1.0)


@compiled
def _sum_supersets(by_set: np.ndarray, sign: float) -> None:
    """Each entry becomes the sum over the sets that hold its own. A sign of −1 undoes that."""
    size, bit = uint64(len(by_set)), uint64(1)
    while bit < size:
        subset = bit
        while subset < size:  # through those with this bit
            by_set[subset - bit] += sign * by_set[subset]
            subset = (subset + uint64(1)) | bit
        bit += bit


@inlined
def _step(edges: np.ndarray, values: np.ndarray, at: int) -> float:
    """Of a left edge: the last leaf below it, less the last leaf below its sibling."""
    sibling = edges[at].end
    return values[sibling - 1] - values[edges[sibling].end - 1]


@compiled
def mean(edges: np.ndarray, spans: np.ndarray, values: np.ndarray, reached: np.ndarray) -> float:
    """The background's mean of the sum of these trees."""
    total = 0.0
    for tree in range(len(spans)):
        total += values[spans[tree, 1] - 1]
        for at in range(spans[tree, 0], spans[tree, 1]):
            if edges[at].left:
                total += _step(edges, values, at) * reached[at]
    return total


@compiled
def add_values(
    edges: np.ndarray,
    sets: np.ndarray,
    spans: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    deepest: int,
    tables: np.ndarray,
    factor: float,
    rows: np.ndarray,
    result: np.ndarray,
) -> None:
    """Add these trees' values, times `factor`, to `result`.

    Unsigned indices spare the loops a test of the sign.
    """
    block = min(BLOCK, rows.shape[1])
    failed = np.zeros((deepest + 1, block), np.uint32)  # by depth on the current path: the sets A
    players = np.empty(deepest, np.uint64)  # by slot
    by_set = np.empty(block)
    for begin in range(0, rows.shape[1], block):
        first, count = uint64(begin), uint64(min(block, rows.shape[1] - begin))
        for tree in range(len(spans)):
            start = uint64(starts[tree])
            for at in range(spans[tree, 0], spans[tree, 1]):
                edge = edges[at]
                if edge.leaf and not edge.left:
                    continue
                players[edge.slot] = edge.player
                _mark_failures(edge, sets, rows, first, count, failed)
                if not edge.left:
                    continue

                step = factor * _step(edges, values, at)
                depth, size = uint64(edge.depth), uint64(1 << edge.width)
                if result.ndim == 3:
                    sums = _pair_sums(tables[start : start + size, 1], edge.width, weights, step)
                    _add_pairs(sums, players[: edge.width], failed[depth, :count], first, result)
                else:
                    for slot in range(edge.width):
                        player, own = players[slot], uint32(1 << slot)
                        if size < count:  # with more rows than sets, work each set out once
                            for subset in range(size):
                                by_set[subset] = step * _value(tables, start, subset, own)
                            for row in range(count):
                                result[player, first + row] += by_set[failed[depth, row]]
                        else:
                            for row in range(count):
                                value = step * _value(tables, start, failed[depth, row], own)
                                result[player, first + row] += value
                start += size


@inlined
def _mark_failures(
    edge: np.record, sets: np.ndarray, rows: np.ndarray, first: int, count: int, failed: np.ndarray
) -> None:
    """Fill the edge's depth of `failed`. A threshold has a loop without branches."""
    depth, above, column = uint64(edge.depth), uint64(edge.depth - 1), uint64(edge.column)
    own, none = uint32(1 << edge.slot), uint32(0)
    if edge.set_words:
        for row in range(count):
            met = takes(edge, sets, rows[column, first + row])
            failed[depth, row] = failed[above, row] | (none if met else own)
    else:
        threshold, missing_left, left = edge.threshold, edge.missing_left, edge.left
        for row in range(count):
            number = rows[column, first + row]
            met = ((number <= threshold) | (np.isnan(number) & missing_left)) == left
            failed[depth, row] = failed[above, row] | (none if met else own)


@inlined
def _value(tables: np.ndarray, start: int, failed: int, own: int) -> float:
    return tables[start + failed, 0] - tables[start + (failed | own), 1]


@compiled
def _pair_sums(second: np.ndarray, width: int, weights: np.ndarray, step: float) -> np.ndarray:
    """(3, sets): a split's sums for pairs, over T ⊇ A with 0, 1 and 2 of the pair added to A.

    They come from its table's `second` sum, so that the background is counted only once.
    """
    terms = second.copy()
    _sum_supersets(terms, -1.0)
    sums = np.empty((3, len(terms)))
    for subset in range(len(terms)):
        absent = count_ones(subset)
        present = width - absent
        share = step * terms[subset] / (weights[present, absent] + weights[absent, present])
        both, one, neither = pair_weights(weights, present, absent)
        sums[0, subset] = share * both
        sums[1, subset] = share * (both + one)
        sums[2, subset] = share * (both + 2 * one + neither)
    for added in range(3):
        _sum_supersets(sums[added], 1.0)
    return sums


@compiled
def _add_pairs(
    sums: np.ndarray, players: np.ndarray, failed: np.ndarray, first: int, result: np.ndarray
) -> None:
    """Add one split's interactions, for the rows from `first` on whose sets A are `failed`."""
    size, count = uint64(sums.shape[1]), uint64(len(failed))
    by_set = np.empty(min(size, count))
    for slot in range(len(players)):
        for other in range(slot):
            high, low = max(players[slot], players[other]), min(players[slot], players[other])
            one, two = uint32(1 << slot), uint32(1 << other)
            if size < count:
                for subset in range(size):
                    by_set[subset] = _interaction(sums, subset, one, two)
                for row in range(count):
                    result[high, low, first + row] += by_set[failed[row]]
            else:
                for row in range(count):
                    result[high, low, first + row] += _interaction(sums, failed[row], one, two)


@inlined
def _interaction(sums: np.ndarray, failed: int, one: int, two: int) -> float:
    singly = sums[1, failed | one] + sums[1, failed | two]
    return sums[0, failed] - singly + sums[2, failed | one | two]
