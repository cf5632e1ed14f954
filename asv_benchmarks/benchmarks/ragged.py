"""Sequences of different lengths, beside the flat buffer, the padded tensor and `torch.nested`."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

import treetensor_cy as ttorch

from .case import OURS, case


def _lengths(count=512):
    return torch.randint(20, 201, (count,))


def _sequences():
    return [torch.randn(int(length), 16) for length in torch.randint(5, 60, (64,))]


@case("ragged", "token loss of 512 sequences, with backward (hand: the flat buffer)")
def ragged_loss(lib):
    lengths = _lengths() // 4
    logits = torch.randn(int(lengths.sum()), 64, requires_grad=True)
    targets = torch.randint(64, (len(logits),))
    if lib.name == OURS:
        scores, targets = (ttorch.NestedTensor.from_concat(x, lengths) for x in (logits, targets))

    def gradient(scores):
        return torch.autograd.grad(F.cross_entropy(scores, targets), logits)[0]

    return lib.choose(ours=lambda: gradient(scores), hand=lambda: gradient(logits))


def _against_padding(lib, work):
    """Each side gives a new tensor. Their layouts differ, so one element is compared."""
    values = [torch.rand(int(length)) for length in (200, *_lengths(511))]
    nested, weights = ttorch.NestedTensor(values), torch.rand(len(values))
    padded = nested.tensor
    return lib.choose(
        ours=lambda: work(nested, weights).concat[100],
        hand=lambda: work(padded, weights).contiguous()[0, 100],
    )


@case("ragged", "* weights[:, None] (hand: padded)")
def ragged_weights(lib):
    return _against_padding(lib, lambda x, weights: x * weights[:, None])


@case("ragged", "[:, 1:] as a new tensor (hand: padded)")
def ragged_shift(lib):
    return _against_padding(lib, lambda x, _: x[:, 1:])


@case("ragged", "cumsum (hand: padded)")
def ragged_cumsum(lib):
    return _against_padding(lib, lambda x, _: x.cumsum(1))


@case("ragged", "sum(1) (hand: padded, or segment_reduce)")
def ragged_sum(lib):
    nested = ttorch.NestedTensor([torch.rand(int(length)) for length in _lengths()])
    padded, values, lengths = nested.tensor, nested.concat, nested.lengths
    forms = [lambda: padded.sum(1), lambda: torch.segment_reduce(values, "sum", lengths=lengths)]
    return lib.choose(ours=lambda: nested.sum(1), hand=forms)


def _collate_and_pad(lib, by_numpy):
    samples = [{"ids": torch.randint(30_000, (int(n),)).tolist()} for n in _lengths(64)]

    def ours():
        batch, masks = ttorch.collate(samples, ragged=["ids"]).to_padded()
        return [batch.ids, masks.ids]

    def with_pad_sequence():
        padded = pad_sequence([torch.tensor(s["ids"]) for s in samples], batch_first=True)
        lengths = torch.tensor([len(s["ids"]) for s in samples])
        return [padded, torch.arange(padded.shape[1]) < lengths[:, None]]

    def with_numpy():
        lengths = np.array([len(s["ids"]) for s in samples])
        mask = np.arange(lengths.max()) < lengths[:, None]
        padded = np.zeros(mask.shape, np.int64)
        ids = itertools.chain.from_iterable(s["ids"] for s in samples)
        padded[mask] = np.fromiter(ids, np.int64, lengths.sum())
        return [torch.from_numpy(padded), torch.from_numpy(mask)]

    return lib.choose(ours=ours, hand=with_numpy if by_numpy else with_pad_sequence)


@case("ragged", "collate and pad 64 token lists (hand: pad_sequence)")
def collate_and_pad(lib):
    return _collate_and_pad(lib, by_numpy=False)


@case("ragged", "the same (hand: one np.fromiter and a masked store)")
def collate_and_pad_beside_numpy(lib):
    return _collate_and_pad(lib, by_numpy=True)


@case("ragged", "pad 64 sequences, with mask")
def pad(lib):
    sequences = _sequences()

    def ours():
        nested = ttorch.NestedTensor(sequences)
        return [nested.tensor, nested.mask]

    def hand():
        padded = pad_sequence(sequences, batch_first=True)
        lengths = torch.tensor([sequence.shape[0] for sequence in sequences])
        return [padded, torch.arange(padded.shape[1]) < lengths[:, None]]

    return lib.choose(ours=ours, hand=hand)


@case("ragged", "elementwise (hand: torch.nested)")
def ragged_math(lib):
    sequences = _sequences()
    ours = ttorch.NestedTensor(sequences)
    jagged = torch.nested.nested_tensor(sequences, layout=torch.jagged)
    return lib.choose(
        ours=lambda: (ours * 2 + ours).concat, hand=lambda: (jagged * 2 + jagged).values()
    )
