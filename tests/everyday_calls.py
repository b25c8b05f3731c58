"""Calls of the routines on NumPy's and scipy.special's reference pages, by how often numerical code makes them.

The calls and their three grades are model-labelled, and do not depend on what traces. Routines that take no array of
numbers are left out: files, text, dates, random numbers, testing and plain constructors.

`python tests/everyday_calls.py [SEED]` runs a draw of 300 and the whole list, and names what is refused.
"""

import collections
import re
import sys

import numpy as np
from numpy_calls import Case, judge

# x and y are 4 x 5, m is a mask and i indices of that shape, and n and p are Python numbers. The rest is made here.
NAMES = {
    "v": "x.ravel()",
    "u": "y.ravel()",
    "k": "abs(i.ravel())",
    "q": "1 / (1 + np.exp(x))",
    "a": "x @ x.T + np.eye(4)",
    "b": "y[:, 0]",
    "z": "x + 1j * y",
    "g": "np.where(m, x, np.nan)",
    "s": "np.arange(20.0) + abs(x.ravel()) / 9",
    "sp": "scipy.special",
}
DAILY = """
np.sum(x); x.sum(axis=0); np.mean(x, axis=1); x.mean(); np.max(x); x.max(axis=1, keepdims=True); np.min(x, axis=0)
np.abs(x); np.sqrt(q); np.exp(x); np.log(q); np.sin(x); np.cos(x); np.dot(x, y.T); x @ y.T; x.T; x.reshape(-1, 2)
np.reshape(x, (5, 4)); x.astype(np.float32); x.copy(); x.flatten(); x.ravel(); np.array([x[0, 0], p, 1]); np.asarray(x)
np.zeros_like(x); np.ones_like(x); np.zeros(x.shape) + x; np.arange(len(v)) * v; np.linspace(v.min(), v.max(), 9)
np.where(x > 0, x, 0); np.where(x > 0); np.concatenate([x, y], axis=1); np.stack([x, y]); np.vstack([x, y])
np.hstack([v, u]); np.argmax(x, axis=1); np.argmin(v); np.argsort(v); np.sort(v); np.unique(k); np.std(x, axis=0)
np.clip(x, -1, 1); np.maximum(x, 0); np.minimum(x, y); np.all(m); np.any(m, axis=0); np.isnan(g); np.linalg.norm(v)
np.transpose(x); np.expand_dims(v, 0); np.squeeze(x[:1]); np.round(x, 1); np.power(q, p); np.append(v, 1.0)
np.cumsum(v); np.median(v); x[m]; x[m].mean(); x[:, k[:3]]; v.tolist(); np.allclose(x, y); np.diff(v); np.tile(v, 2)
"""
OFTEN = """
np.prod(x, axis=1); np.var(x, ddof=1); np.average(v, weights=s); np.percentile(v, [25, 75]); np.quantile(x, 0.9, axis=0)
np.nanmean(g); np.nansum(g, axis=0); np.nanmax(g); np.nanmin(g, axis=1); np.nanstd(g); np.nanmedian(g); np.nan_to_num(g)
np.histogram(v, bins=5); np.bincount(k); np.bincount(k, u, minlength=4); np.cov(x); np.corrcoef(v, u)
np.interp(u, s, v); np.count_nonzero(m); np.nonzero(m); np.argwhere(m); np.searchsorted(s, u); np.isin(k, [0, 2])
np.array_equal(x, y); np.unique(k, return_counts=True); np.isclose(x, y); np.isfinite(g); np.isinf(x)
np.logical_and(m, x > 0); np.logical_or(m, x > 0); np.logical_not(m); np.square(x); np.sign(x); np.floor(x); np.ceil(x)
np.log10(q); np.log2(q); np.log1p(q); np.tanh(x); np.tan(x); np.arctan2(y, x); np.arccos(q); np.arcsin(q); np.arctan(x)
np.deg2rad(x); np.rad2deg(x); np.radians(x); np.degrees(x); np.multiply(x, y); np.divide(x, q); np.add(x, y)
np.subtract(x, y); np.mod(k, 2); np.real(z); np.imag(z); np.conj(z); np.angle(z); np.matmul(a, x); np.outer(v, u)
np.cross(x[:, :3], y[:, :3]); np.einsum('ij,kj->ik', x, y); np.tensordot(x, y, 2); np.trace(a); np.diag(a); np.diag(b)
np.triu(a, 1); np.tril(a); np.linalg.inv(a); np.linalg.solve(a, b); np.linalg.det(a)
np.linalg.svd(x, full_matrices=False); np.linalg.eigh(a); np.linalg.eig(a); np.linalg.cholesky(a); np.linalg.pinv(x)
np.linalg.lstsq(x.T, y[0], rcond=None); np.linalg.norm(x, axis=1); np.fft.fft(v); np.fft.ifft(z); np.fft.rfft(v)
np.fft.fft2(x); np.fft.fftshift(x); np.convolve(v, u[:3], mode='same'); np.gradient(x); np.polyfit(s, v, 2)
np.polyval(b, x); np.meshgrid(v, b); np.repeat(v, 2); np.roll(x, 1, axis=0); np.flip(x, 1); np.flipud(x); np.fliplr(x)
np.pad(x, 1); np.pad(v, 2, mode='edge'); np.delete(x, 1, axis=0); np.insert(v, 0, p); np.split(x, 2)
np.array_split(v, 3); np.column_stack([v, u]); np.dstack([x, y]); np.r_[0, v]; np.c_[v, u]; np.swapaxes(x, 0, 1)
np.moveaxis(x, 0, -1); np.atleast_2d(v); np.atleast_1d(p * v[0]); np.copy(x); np.broadcast_to(b, (3, 4))
np.full_like(x, p); np.full((2, 2), v[0]); np.empty_like(x).shape; np.ascontiguousarray(x.T); np.take(v, k); np.shape(x)
np.size(x); np.amax(x, 0); np.amin(x); x.sum().item(); x.std(); x.min(); x.argmax(); x.dot(u[:5]); sp.expit(x)
sp.logsumexp(x, axis=1); sp.softmax(x, axis=1); sp.gammaln(q); sp.erf(x); sp.gamma(q); sp.comb(k + 4, 2)
"""
SELDOM = """
np.cumprod(q); np.ptp(x); np.nanvar(g); np.nanargmax(g); np.nanargmin(g); np.nanprod(g); np.nancumsum(g)
np.nanpercentile(g, 50); np.digitize(u, s); np.histogram2d(v, u, 3); np.histogramdd(x.T, 2); np.histogram_bin_edges(v)
np.correlate(v, u, 'full'); np.trapezoid(v, s); np.ediff1d(v); np.unwrap(v * 3); np.kron(a, x); np.inner(v, u)
np.vdot(z, z); np.vecdot(x, y); np.linalg.qr(x); np.linalg.slogdet(a); np.linalg.eigvalsh(a); np.linalg.eigvals(a)
np.linalg.matrix_rank(x); np.linalg.matrix_power(a, 3); np.linalg.cond(a); np.linalg.multi_dot([a, x, y.T])
np.linalg.norm(x, 2); np.linalg.tensorinv(a, 1); np.fft.irfft(z); np.fft.ifft2(z); np.fft.fftn(x); np.fft.ifftn(z)
np.fft.rfft2(x); np.fft.ifftshift(v); np.expm1(x); np.exp2(x); np.cbrt(x); np.sinh(x); np.cosh(x); np.arcsinh(x)
np.arccosh(1 / q); np.arctanh(q); np.sinc(x); np.hypot(x, y); np.logaddexp(x, y); np.reciprocal(q); np.negative(x)
np.floor_divide(x, q); np.remainder(x, q); np.fmod(x, q); np.divmod(x, q); np.modf(x); np.frexp(x); np.ldexp(x, i)
np.rint(x); np.trunc(x); np.fix(x); np.around(x); np.fabs(x); np.fmax(g, y); np.fmin(g, y); np.copysign(x, y)
np.signbit(x); np.heaviside(x, 0.5); np.nextafter(x, y); np.gcd(k, 6); np.i0(x); np.logical_xor(m, x > 0)
np.bitwise_and(k, 1); np.bitwise_or(k, 2); np.bitwise_xor(k, 3); np.invert(m); np.left_shift(k, 2); np.right_shift(k, 1)
np.packbits(m); np.equal(x, y); np.not_equal(x, y); np.greater(x, y); np.less_equal(x, y); np.isreal(z)
np.iscomplexobj(z); np.real_if_close(z); np.select([x < 0, x < 1], [y, x], p); np.choose(k, [v, u]); np.extract(m, x)
np.piecewise(v, [v < 0], [np.abs, 1]); np.compress(m[0], x, 1); np.flatnonzero(m); np.take_along_axis(x, i, 1)
np.unravel_index(np.argmax(x), x.shape); np.ravel_multi_index((k, k), (2, 2)); np.diagonal(a); np.diagflat(b)
np.fill_diagonal(t, 0); np.put(t, [0, 2], p); np.putmask(t, m, 0); np.copyto(t, y); np.add.at(t, k[:3], 1); t.fill(p)
t.sort(); a[np.triu_indices_from(a, 1)]; x[np.ix_(k[:2], k[:3])]; np.add.reduce(x); np.maximum.accumulate(v)
np.subtract.outer(v, b); np.add.reduceat(v, [0, 5]); np.partition(v, 3); np.argpartition(v, 3); np.lexsort((v, k))
np.setdiff1d(k, [0]); np.intersect1d(v, u); np.union1d(v, u); np.trim_zeros(k); np.rot90(x); np.rollaxis(x, 1)
np.resize(v, (3, 9)); np.block([[a, x]]); np.hsplit(x, [2]); np.vsplit(x, 2); np.broadcast_arrays(x, y[0])
np.atleast_3d(x); np.vander(b, 3); np.logspace(v[0], 2, 5); np.geomspace(q[0, 0], 9, 5); np.polyder(b); np.polyint(b)
np.polyadd(b, v); np.polymul(b, b); np.roots(b); np.polynomial.polynomial.polyval(x, [1, 2, 3])
np.apply_along_axis(np.sum, 0, x); np.vectorize(abs)(x); x.view(np.int64)
np.lib.stride_tricks.sliding_window_view(v, 3); np.ndim(x); np.result_type(x, k).itemsize; x.cumsum(0); x.clip(0)
x.round(); x.var(); sp.erfc(x); sp.erfinv(q); sp.erfcinv(q); sp.erfcx(x); sp.ndtr(x); sp.ndtri(q); sp.log_ndtr(x)
sp.logit(q); sp.log_expit(x); sp.log_softmax(x, axis=1); sp.digamma(q); sp.psi(q); sp.polygamma(1, q); sp.beta(q, 2)
sp.betaln(q, 2); sp.loggamma(q); sp.factorial(k); sp.binom(k + 4, 2); sp.xlogy(q, q); sp.xlog1py(x, q); sp.entr(q)
sp.rel_entr(q, 0.5); sp.kl_div(q, 0.5); sp.i0(x); sp.i1(x); sp.i0e(x); sp.iv(2, q); sp.jv(1, q); sp.j0(x); sp.j1(x)
sp.kv(1.5, q); sp.gammainc(2, q); sp.gammaincc(2, q); sp.betainc(2, 3, q); sp.boxcox(q, 0.5); sp.huber(1, x)
sp.exprel(x); sp.lambertw(q); sp.hyp2f1(1, 2, 3, q); sp.zeta(1 / q); sp.eval_legendre(3, q); sp.ellipk(q); sp.exp1(q)
sp.stdtr(5, x)
"""
WEIGHTS = {
    call: weight
    for text, weight in ((DAILY, 25), (OFTEN, 5), (SELDOM, 1))
    for call in text.strip().replace("\n", "; ").split("; ")
}


def drawn(seed, count=300):
    """A call may come up several times, as it does in programs."""
    chances = np.array([*WEIGHTS.values()]) / sum(WEIGHTS.values())
    return np.random.default_rng(seed).choice([*WEIGHTS], count, p=chances).tolist()


def case(call):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(2, 4, 5))
    arguments = x, y, random.random((4, 5)) < 0.8, random.integers(-1, 2, (4, 5)), 2, 1.5, [1.0, 2.5, -3.0]
    used = {*re.findall(r"\w+", call)}
    return Case(call, arguments, x, "; ".join(["pass", *[f"{n} = {NAMES[n]}" for n in NAMES if n in used]]))


def main(seed="0"):
    outcomes = {call: judge(case(call)) for call in WEIGHTS}
    for label, calls in (("a draw", drawn(int(seed))), ("the whole list", WEIGHTS)):
        print(f"{label}:", dict(collections.Counter(outcomes[call].partition(":")[0] for call in calls)))
    share = sum(weight for call, weight in WEIGHTS.items() if outcomes[call] == "agree") / sum(WEIGHTS.values())
    print(f"by weight, {share:.1%} agree\nrefused:", "; ".join(call for call in WEIGHTS if outcomes[call] == "refused"))
    for call, outcome in outcomes.items():
        if outcome not in ("agree", "refused"):
            print(call, outcome[:300])


if __name__ == "__main__":
    main(*sys.argv[1:])
