"""Float64 truth for models of sequences, by enumeration and by dense algebra."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import linalg, stats
from scipy.special import logsumexp

import latentmix as lm


def log(values):
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(values, float))


def split(x, lengths):
    return np.split(np.asarray(x), np.cumsum(lengths)[:-1])


def every_path(initial, transitions, log_likelihoods):
    """All the paths of one sequence, and the log joint density of each."""
    steps, k = log_likelihoods.shape
    paths = np.array(list(itertools.product(range(k), repeat=steps)))
    moves = log(transitions)[paths[:, :-1], paths[:, 1:]].sum(1)
    return paths, log(initial)[paths[:, 0]] + moves + log_likelihoods[np.arange(steps), paths].sum(1)


def enumerated_marginals(initial, transitions, log_likelihoods):
    paths, scores = every_path(initial, transitions, log_likelihoods)
    return np.einsum("p,ptk->tk", np.exp(scores - logsumexp(scores)), np.eye(len(initial))[paths])


class Smoothed(NamedTuple):
    log_probs: np.ndarray
    marginals: np.ndarray
    firsts: np.ndarray
    pairs: np.ndarray


def forward_backward(initial, transitions, log_likelihoods, lengths, weights=None):
    """The textbook recursions, for sequences too long to enumerate."""
    moves, results = log(transitions), []
    for evidence in split(log_likelihoods, lengths):
        alpha, beta = np.zeros((2, *evidence.shape))
        alpha[0] = log(initial) + evidence[0]
        for t in range(1, len(evidence)):
            alpha[t] = np.logaddexp.reduce(alpha[t - 1][:, None] + moves) + evidence[t]
            beta[-t - 1] = np.logaddexp.reduce(moves + evidence[-t] + beta[-t], axis=1)
        total = logsumexp(alpha[-1])
        pairs = np.exp(alpha[:-1, :, None] + moves + (evidence + beta)[1:, None] - total).sum(0)
        results.append((total, np.exp(alpha + beta - total), pairs))
    totals, marginals, pairs = zip(*results, strict=True)
    weights = np.ones(len(lengths)) if weights is None else np.asarray(weights, float)
    firsts = weights @ np.array([m[0] for m in marginals])
    return Smoothed(np.array(totals), np.concatenate(marginals), firsts, np.tensordot(weights, pairs, 1))


def normal_log_likelihoods(emissions, x):
    means, variances = (np.asarray(leaf, float) for leaf in emissions)
    return np.nansum(stats.norm.logpdf(np.asarray(x)[:, None], means, np.sqrt(variances)), axis=2)


def normal_hmm(initial, transitions, means, variances=1.0):
    means = np.reshape(means, (len(initial), -1)).astype(float)
    emissions = lm.GaussianParams(means, np.broadcast_to(variances, means.shape).astype(float))
    return lm.HMMParams(np.array(initial, float), np.array(transitions, float), emissions)


def smoothed_normal(params, x, lengths, weights=None):
    return forward_backward(*params[:2], normal_log_likelihoods(params.emissions, x), lengths, weights)


def draw_states(rng, initial, transitions, lengths):
    states = []
    for length in lengths:
        probs = initial
        for _ in range(length):
            states.append(rng.choice(len(initial), p=probs))
            probs = transitions[states[-1]]
    return np.array(states)


class Dense(NamedTuple):
    """One sequence's states and observations as one Gaussian, given its observed cells."""

    log_prob: float
    mean: np.ndarray
    """(steps, n + d)."""
    covariance: np.ndarray
    """(steps, n + d, steps, n + d)."""

    def marginals(self, part):
        return self.mean[:, part], np.einsum("tatb->tab", self.covariance)[:, part, part]


def dense(params, x):
    start, first, a, q, c, r, offset = (
        None if leaf is None else np.asarray(leaf, float) for leaf in params[:7]
    )
    (steps, d), n = x.shape, len(start)
    powers = [np.linalg.matrix_power(a, t) for t in range(steps)]
    states = np.block([[powers[t - s] * (s <= t) for s in range(steps)] for t in range(steps)])
    both = np.kron(np.eye(steps), np.r_[np.eye(n), c]) @ states
    mean = both[:, :n] @ start + np.tile(np.r_[np.zeros(n), np.zeros(d) if offset is None else offset], steps)
    covariance = both @ linalg.block_diag(first, *[q] * (steps - 1)) @ both.T
    covariance += np.kron(np.eye(steps), linalg.block_diag(np.zeros((n, n)), r))

    values = np.c_[np.full((steps, n), np.nan), x].ravel()
    seen = ~np.isnan(values)
    known = covariance[np.ix_(seen, seen)]
    log_prob = stats.multivariate_normal.logpdf(values[seen], mean[seen], known) if seen.any() else 0.0
    gain = np.linalg.solve(known, covariance[seen]).T
    mean, covariance = mean + gain @ (values[seen] - mean[seen]), covariance - gain @ covariance[seen]
    return Dense(log_prob, mean.reshape(steps, -1), covariance.reshape(steps, n + d, steps, n + d))


def kalman_log_prob(params, x):
    """The covariance filter in Joseph's form, for a complete sequence of any length."""
    mean, covariance, a, q, c, r = (np.asarray(leaf, float) for leaf in params[:6])
    total = 0.0
    for row in x - (0 if params.emission_offset is None else np.asarray(params.emission_offset, float)):
        spread = c @ covariance @ c.T + r
        total += stats.multivariate_normal.logpdf(row, c @ mean, spread)
        gain = np.linalg.solve(spread, c @ covariance).T
        kept = np.eye(len(mean)) - gain @ c
        mean = a @ (mean + gain @ (row - c @ mean))
        covariance = a @ (kept @ covariance @ kept.T + gain @ r @ gain.T) @ a.T + q
    return total
