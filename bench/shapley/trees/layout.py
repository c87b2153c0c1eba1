"""A forest as the kernels take it, for one way of grouping its columns into players."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from .forest import Forest, Tree, check_size
from .kernels import edges as edge_kernels

TREE = np.dtype(
    [
        ("first", "i8"),  # its edges are first to last, less one
        ("last", "i8"),
        ("margin", "i8"),  # the first that it adds to
        ("depth", "i8"),
        ("width", "i8"),  # the most players on a path
        ("entries", "f8"),  # in its tables: for each split, the sets of the players on its path
        ("joint", "?"),  # whether a split reads several players
    ]
)


@dataclass(frozen=True)
class Part:
    """Some trees, and what their leaves add to one margin.

    arrays: the first arguments of every kernel: edges, sets, spans and values.
    """

    trees: np.ndarray
    arrays: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]

    def __len__(self) -> int:
        return len(self.trees)

    def among(self, trees: np.ndarray) -> "Part":
        """Those of its trees that are also in `trees`."""
        return self.take(np.isin(self.trees["first"], trees["first"]))

    def take(self, chosen: np.ndarray) -> "Part":
        edges, sets, spans, values = self.arrays
        return Part(self.trees[chosen], (edges, sets, spans[chosen], values))

    @cached_property
    def columns(self) -> np.ndarray:
        """Those that its trees read."""
        read = [self.arrays[0]["column"][first:last] for first, last in self.arrays[2]]
        return np.unique(np.concatenate([np.zeros(0, int), *read]))

    @property
    def depth(self) -> int:
        return int(self.trees["depth"].max(initial=0))

    @property
    def width(self) -> int:
        return int(self.trees["width"].max(initial=0))


class Layout:
    """`players` says, for each column that `forest.numbers` gives, which player it belongs to.

    Only the columns that the trees read are kept, and numbered anew: plain ones, then joint ones.
    Players are numbered anew too: `self.players` holds those that the trees read.
    """

    def __init__(self, forest: Forest, players: np.ndarray) -> None:
        check_size(sum(len(tree.left) for tree in forest.trees))
        self.forest = forest
        grown = [tree for tree in forest.trees if tree.left[0] >= 0]
        split_on = [np.zeros(0, int), *(tree.column[tree.left >= 0] for tree in grown)]
        read = set(np.flatnonzero(np.bincount(np.concatenate(split_on))).tolist())
        joint = sorted(read & forest.joints.keys())
        self.joints = [forest.joints[column] for column in joint]
        plain = sorted(read.difference(joint).union(*(each.parts for each in self.joints)))
        self.plain = np.array(plain, np.int64)
        self.place = np.zeros(max(plain + joint, default=0) + 1, np.int64)
        self.place[plain + joint] = np.arange(len(plain + joint))
        self.players, self.player_of = np.unique(players[self.plain], return_inverse=True)
        # For each column, the players that it reads.
        self.members = [[player] for player in self.player_of.tolist()]
        for each in self.joints:
            self.members.append(np.unique(self.player_of[self.place[list(each.parts)]]).tolist())

        self.intercept = forest.intercept.astype(np.float64)
        for tree in forest.trees:
            if tree.left[0] < 0:
                self.intercept[tree.margin : tree.margin + tree.value.shape[1]] += tree.value[0]
        self.covered = all(tree.cover[0] > 0 for tree in grown)
        self.parts = self._parts(grown)
        self.depth = max(part.depth for part in self.parts)
        self.weights = _shapley_weights(self.depth * max(map(len, self.members), default=1))

    def _parts(self, grown: list[Tree]) -> list[Part]:
        """Set the edges, the sets and the reach, and return the trees of each margin."""
        edges = np.zeros(sum(len(tree.left) - 1 for tree in grown), edge_kernels.EDGE)
        values = np.zeros((self.forest.trees[0].value.shape[1] if grown else 1, len(edges)))
        trees, first = np.zeros(len(grown), TREE), 0
        first_members = np.array([members[0] for members in self.members], np.int64)
        is_joint = np.array([len(members) > 1 for members in self.members], bool)
        self.sets, starts = _joined_sets(grown)
        for index, tree in enumerate(grown):
            last = edge_kernels.lay_out(self._nodes(tree, starts), first_members, edges, first)
            values[:, first:last] = tree.value[edges["node"][first:last]].T
            trees[index] = first, last, tree.margin, 0, 0, 0, False
            first = last
        # A pruned tree has nodes that no path reaches, and so fewer edges than were made room for.
        edges, values = edges[:first], values[:, :first]
        self.trees, self.edges = trees, edges
        self.values = values = np.where(edges["leaf"], values, 0)

        def by_tree(operation: np.ufunc, by_edge: np.ndarray) -> np.ndarray:
            return operation.reduceat(by_edge, trees["first"], axis=-1)

        trees["depth"], trees["width"] = (by_tree(np.maximum, edges[n]) for n in ("depth", "width"))
        trees["entries"] = by_tree(np.add, np.exp2(edges["width"].clip(max=64)) * edges["left"])
        trees["joint"] = by_tree(np.logical_or, is_joint[edges["column"]])
        reach = np.abs(self.intercept)
        margins = trees["margin"] + np.arange(len(values))[:, None]
        np.add.at(reach, margins, by_tree(np.maximum, np.abs(values)))
        self.reach = reach.max()  # no margin is larger

        spans, parts = np.column_stack([trees["first"], trees["last"]]), []
        for margin in range(len(self.intercept)):
            among_values = margin % len(values)
            every = Part(trees, (self.edges, self.sets, spans, values[among_values]))
            parts.append(every.take(trees["margin"] + among_values == margin))
        return parts

    @cached_property
    def spans_by_margin(self) -> tuple[np.ndarray, np.ndarray]:
        """Every margin's trees, one margin after another, and where each margin's begin."""
        starts = np.cumsum([0, *map(len, self.parts)])
        return np.concatenate([part.arrays[2] for part in self.parts]), starts

    @cached_property
    def member_table(self) -> np.ndarray:
        """(columns, most): the players that each column reads, and then -1."""
        table = np.full((len(self.members), max(map(len, self.members))), -1)
        for column, players in enumerate(self.members):
            table[column, : len(players)] = players
        return table

    def _nodes(self, tree: Tree, starts: dict[int, int]) -> np.ndarray:
        nodes = np.zeros(len(tree.left), edge_kernels.NODE)
        for name in ("left", "right", "threshold", "missing_left", "cover"):
            nodes[name] = getattr(tree, name)
        nodes["column"] = self.place[np.where(tree.left >= 0, tree.column, 0)]
        if sets := tree.sets:
            nodes["set_start"][list(sets)] = [starts[id(words)] for words in sets.values()]
            nodes["set_words"][list(sets)] = [len(words) for words in sets.values()]
        return nodes

    def numbers(self, table: Any) -> np.ndarray:
        """(columns, rows), from what the estimator is passed."""
        numbers = np.empty((len(self.members), table.shape[0]))
        numbers[: len(self.plain)] = self.forest.numbers(table, self.plain).T
        for column, joint in enumerate(self.joints, len(self.plain)):
            numbers[column] = joint.combine(list(numbers[self.place[list(joint.parts)]]))
        return numbers

    def margins(self, numbers: np.ndarray) -> np.ndarray:
        """(rows, margins)."""
        sums = np.repeat(self.intercept[:, None], numbers.shape[1], axis=1)
        for part, found in zip(self.parts, sums, strict=True):
            edge_kernels.add_leaves(*part.arrays, numbers, found)
        return sums.T


def _joined_sets(trees: list[Tree]) -> tuple[np.ndarray, dict[int, int]]:
    """All the sets' words, and where each set starts, by its id: many nodes may share one."""
    distinct = {id(words): words for tree in trees for words in tree.sets.values()}
    starts = np.cumsum([0, *map(len, distinct.values())]).tolist()
    joined = np.concatenate([np.zeros(0, np.uint32), *distinct.values()])
    return joined, dict(zip(distinct, starts, strict=False))


def _shapley_weights(most: int) -> np.ndarray:
    """[a, b]: (a − 1)! b! / (a + b)!, or 0 where a is 0.

    A game that pays 1 where a players are all present and b others all absent gives each of the
    first [a, b], and each of the others −[b, a].
    """
    counts = np.arange(most + 1)
    weights = np.zeros((most + 1, most + 1))
    weights[1:] = special.beta(counts[1:, None], counts + 1)
    return weights
