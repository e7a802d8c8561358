"""Uses of every tensor operation, as expressions for `support.expressions`."""

import ast

import tynx
from support.expressions import lines

_UNARY = {
    "a": "abs neg exp exp2 expm1 sin cos tan atan sinh cosh tanh asinh erf erfc sigmoid relu "
    "square reciprocal floor ceil round trunc frac sign signbit deg2rad rad2deg lgamma digamma",
    "v": "clone",
    "pos": "log log2 log10 log1p sqrt rsqrt",
    "unit": "asin acos atanh erfinv",
    "prob": "logit",
    "halves": "abs floor ceil round trunc frac sign signbit relu asinh expm1 sinh",
    "holes": "isnan isinf isfinite isposinf isneginf logical_not nan_to_num signbit",
    "ints": "abs neg sign square relu floor ceil round trunc exp sin isfinite isinf bitwise_not",
}
_BINARY = "add sub mul div floor_divide remainder fmod maximum minimum fmax fmin eq ne lt le gt ge"
_REDUCTIONS = "sum mean amax amin nansum nanmean var std var_mean std_mean logsumexp any all"
_ALONG = "max min argmax argmin median"

ELEMENTWISE = [f"T.{name}({x})" for x, names in _UNARY.items() for name in names.split()]
ELEMENTWISE += [
    f"T.{name}({operands})"
    for name in _BINARY.split()
    for operands in ("a, v", "ints, counts", "ints, pos")
]
ELEMENTWISE += lines("""
T.acosh(pos + 1); T.round(a * 100, decimals=-1); T.round(a, decimals=2); T.logit(prob, 0.2)
T.atan2(a, v); T.hypot(a, v); T.logaddexp(a, v); T.xlogy(a, pos); T.xlogy(mask, pos * mask).detach()
T.copysign(a, v); T.copysign(a, -1); T.lerp(a, b, 0.3); T.lerp(a, b, 0.8); T.lerp(a, b, prob)
T.addcmul(a, b, c, value=2); T.addcdiv(a, b, pos, value=-1); T.add(a, b, alpha=3); a.sub(2, alpha=2)
T.clamp(a, -0.5, 0.5); T.clamp(halves, -1, 1); a.clamp(max=b); a.clamp(b, c); ints.clamp(0, 4)
ints.clamp(0.5, 4.5); T.clamp_min(a, 0); T.clamp_max(a, 0); holes.clamp(0, 1).detach()
T.maximum(ties, ties.flip(0)); T.fmax(holes, holes.T).detach(); T.max(a, b); a.min(other=v)
T.pow(pos, a); a ** 2; a ** 3; pos ** 0.5; pos ** -1.5; 2 ** a; ints ** 5; ints ** counts; a ** 0
ints ** 0; ints ** 2.0; 2 ** counts; halves ** 1; T.nan_to_num(holes, 1.0, 2.0, -3.0)
T.div(a, b, rounding_mode="trunc"); T.div(ints, -counts, rounding_mode="trunc")
T.div(ints, -counts, rounding_mode="floor"); ints % -3; 7 % counts; 7 // counts; 1 / ints; 2 - a
a + 1, 1 + a, a - b, a * 2, 2 * a, a / b, -a, +a, abs(a)
a < b, a <= 0, a > b, a >= 0, a == a, a != b; T.bitwise_and(ints, counts)
T.bitwise_or(ints, counts); T.bitwise_xor(ints, counts); T.bitwise_left_shift(counts, index)
T.bitwise_right_shift(ints, counts); 1 << counts; 64 >> counts
mask & mask[0], mask | mask[0], mask ^ True, ~mask, True & mask; mask + mask, mask * mask
T.logical_and(a, mask); T.logical_or(ints, mask); T.logical_xor(ints, mask)
T.isclose(a, a + b * 1e-5); T.isclose(holes, holes); T.isclose(holes, holes, equal_nan=True)
T.isin(ints, labels); T.isin(ints, 3, invert=True); T.where(mask, a, b); T.where(mask, a, 0)
T.where(mask, 1.0, -1); T.where(mask, ints, 2); a.where(mask, v); a * np.float32(2)
mask * 2, mask * 2.5, mask + ints, mask / 2, ints + s, ints.int() + ints[0, 0], ints.int() * 2
ints.byte() + ints.char(), ints.short() * ints.int()
a.half() * s, a.half() + b, a.float() + s.double()
a.long(), a.int(), a.bool(), mask.float(), ints.double(), a.type(T.float64), a.type_as(ints)
a.type(T.LongTensor), a.to(T.double), a.to("cpu", T.long), a.to(ints), a.cpu(), a.bfloat16().float()
""")

REDUCTIONS = [
    f"T.{name}(cube, {how})"
    for name in _REDUCTIONS.split()
    for how in ("1", "(0, -1), keepdim=True", "axis=-1, keepdims=True")
]
REDUCTIONS += [
    f"T.{name}({operands})"
    for name in _ALONG.split()
    for operands in ("cube", "cube, 1", "cube, -1, keepdim=True", "s", "s, 0, True", "ints, axis=0")
]
REDUCTIONS += lines("""
T.prod(cube, 1); T.prod(cube, axis=-1, keepdims=True)
a.sum(), a.mean(), a.prod(), a.var(), a.std(), a.any(), a.all()
s.sum(), s.mean(0), s.prod(), s.amax()
ints.sum(), mask.sum(0), ints.int().prod(1), ints.sum(dtype=T.float32), mask.any(1), mask.all(0)
none.sum(0), none.prod(0), none.any(), none.all(), none.logsumexp(0), none.norm(), none.mean(1)
a.var(False), a.std(1, unbiased=False), a.var(0, correction=2), a.std(0, True, True); ties.std(1)
ties.max(1), ties.min(1); ties.max(), ties.amax(1), ties.amin(0); ties.prod(1); ties.argmax(1)
holes.max(1), holes.argmin(1), holes.median(1).values.detach()
mask.max(), mask.max(1), mask.amin(0); holes.nansum(1), holes.nanmean(0); a.argmax(keepdim=True)
T.count_nonzero(ints), ties.count_nonzero(1)
[x.detach() for x in (*T.aminmax(a), *a.aminmax(dim=1, keepdim=True))]
a.max(1).values, a.min(0).indices; T.norm(a)
a.norm(1), a.norm(3, 1), a.norm(inf, 0, True), a.norm(-inf), a.norm(0), a.norm(dim=(0, 1))
ties.norm(2, 1); T.dist(a, b), a.dist(b, 1); cube.sum_to_size(3, 1); T.logsumexp(a * 200, 1)
T.logsumexp(a.masked_fill(mask, -inf), 1); T.logsumexp(ints, 0); T.softmax(cube, 1); s.softmax(0)
T.log_softmax(cube * 50, -1); a.softmax(dim=0, dtype=T.float64)
a.masked_fill(mask, -inf).softmax(1)
T.linalg.norm(a), T.linalg.norm(a, 1), T.linalg.norm(a, inf), T.linalg.norm(cube, 3, dim=1)
T.linalg.vector_norm(cube, 1, (0, 2)); T.linalg.matrix_norm(cube), T.linalg.matrix_norm(cube, -1)
T.cumsum(a, 1); mask.cumsum(0); s.cumsum(0); T.cumprod(line, 2); ties.cumprod(1); ints.cumprod(0)
T.cummax(line, 2); T.cummin(line, -1); ties.cummax(1); holes.cummin(1); T.logcumsumexp(line * 30, 2)
T.sort(cube, 1); a.sort(descending=True); ties.sort(dim=1, descending=True, stable=True); s.sort()
holes.sort(); T.argsort(a, 0); ints.argsort(descending=True); T.topk(line, 3); a.topk(2, 0, False)
a.topk(0); T.kthvalue(line, 3); a.kthvalue(2, 0, True); T.quantile(a, 0.3)
T.mode(counts); ties.mode(0, True); mask.mode(1).values
a.quantile(0.5, 1, True)
line.quantile(prob[0].detach(), 2)
[a.quantile(0.4, 1, interpolation=i) for i in ("lower", "higher")]
[a.quantile(0.4, 1, interpolation=i) for i in ("nearest", "midpoint")]; T.searchsorted(halves, a)
T.searchsorted(halves, ties, right=True); T.searchsorted(a.sort()[0], b)
T.searchsorted(halves, ties, side="left", out_int32=True); T.bucketize(ties, halves)
""")

SHAPES = lines("""
T.reshape(cube, (4, -1)); cube.view(-1, 2); cube.reshape(shape=(24,)); T.flatten(cube, 1)
s.flatten(); T.ravel(cube); T.unflatten(cube, 2, (2, -1)); a.view_as(b.T); a.reshape_as(b.T)
v.expand_as(a); T.squeeze(column); column.squeeze(0); column[None].squeeze(axis=(0, 2))
T.unsqueeze(a, -1); s.squeeze(); T.permute(cube, (2, 0, 1)); cube.permute(dims=(1, 0, 2))
T.transpose(cube, 0, -1); T.t(a), v.t(), a.T; cube.mT.contiguous(); T.movedim(cube, 0, -1)
cube.movedim((0, 1), (2, 0)); column.expand(2, -1, 4); T.broadcast_to(v, (2, 4))
T.broadcast_tensors(column, v); tuple(T.broadcast_shapes((3, 1), (4,))); T.narrow(a, 1, 1, 2)
a.narrow(1, -2, 2); T.select(cube, 1, -1); T.flip(cube, (0, 2)); reversed(a); T.cat([a, b], 1)
T.cat((a, none, ints)); T.cat([T.tensor([]), a]); T.concatenate([a, b], axis=-1)
T.stack([a, b], -1); T.stack([s, s]); T.hstack([v, s]), T.hstack([a, column]); T.vstack([a, v])
T.column_stack([a, v3]); T.atleast_1d(s), T.atleast_2d(v), T.atleast_2d(s); T.split(line, 4, 2)
a.split([1, 0, 3], dim=1); a.split(2)[1]; none.split(2); T.chunk(line, 4, -1); a.chunk(5)
T.tensor_split(line, 4, 2); a.tensor_split([1, 3], 1); T.unbind(cube, 1); list(a); a.repeat(2, 1)
a.repeat(2, 1, 3); s.repeat(3); a.repeat(0, 2); T.tile(cube, (2, 2)); T.repeat_interleave(a, 2)
a.repeat_interleave(3, 1); a.repeat_interleave(labels, 0, output_size=5)
T.fliplr(a), T.flipud(a), T.split(a, split_size_or_sections=2)
T.roll(a, 1)
a.roll(-5, 1); cube.roll((1, 2), (0, 2)); [T.rot90(cube, n, (1, 2)) for n in range(4)]
line.unfold(2, 3, 2); cube.unfold(1, 2, 1); T.diff(a); a.diff(2, 0, prepend=b); mask.diff()
T.meshgrid(v, v3, indexing="ij"); T.meshgrid([v, v3, v6], indexing="xy"); T.tril(cube); T.triu(a, 1)
a.tril(-1); mask.triu(-1); T.diag(v); v.diag(-1); a.diag(1); T.trace(a); T.diagonal(a)
a.diagonal(-1); a.diagonal(5); a.diagonal(-4); cube.diagonal(1, 2, 0); T.diag_embed(a, 1)
a.diag_embed(0, 2, 0); a.clone().fill_diagonal_(2); T.detach(a); a.data; (a * 1).detach_()
a.size(), a.size(-1), a.dim(), a.ndim, a.ndimension(), T.numel(a), a.nelement(), a.size().numel()
a.element_size(), a.is_floating_point(), T.is_floating_point(ints), T.is_tensor(a), a.is_cuda
a.is_contiguous(), a.T.is_contiguous(), a[:, :2].is_contiguous(), a[1:].is_contiguous()
""")

INDEXING = lines("""
a[1]; a[-1, 2]; a[1:]; a[5:]; a[-2:-1]; a[:, ::2]; cube[..., 1]; cube[None, :, None, 1:3]; s[None]
s[...]; a[[2, 0, 2]]; a[:, labels]; a[[0, 1], [-1, 2]]; a[index]; cube[:, index, labels[:, None]]
a[labels[0]]; cube[[0, 1], :, [3, 0]]; cube[0, :, labels]; cube[..., [1]]; a[np.array([1, -1])]
a[[]]; a[True]; a[T.arange(3), labels]; image[:, [0, 1], :, [2, 3]]; cube[1, labels[:2], 1:]
a[range(3), labels]; put(a, 0, v); put(a, at[:, 1], 5); put(a, at[1:, ::2], s)
put(a, [2, 0], b[:2]); put(a, mask, 0); put(a, at[[0, 1], [1, 3]], v[:2])
put(cube, at[:, :, labels], v3); put(ints, 0, 2.7); put(a, ..., v)
put(cube, at[[0, 1], :, [3, 0]], v3); put(a, at[None], b); put(cube, at[:, mask], s)
T.gather(a, 0, index); a.gather(1, order[:, :2]); a.gather(-1, labels[:, None])
v.gather(0, labels[0]); T.scatter(a, 0, order, b[:2]); a.scatter(1, labels[:, None], 2.0)
a.scatter(1, labels[:2, None], value=1); a.scatter(0, order[:, :2], b).detach()
a.scatter(1, index, 2.0, reduce="multiply").detach(); T.scatter_add(a, 1, index, b)
T.scatter_reduce(a, 1, index, b, "sum")
[a.scatter_reduce(1, index, b, how) for how in ("prod", "mean", "amax", "amin")]
[a.scatter_reduce(1, index, b, how, include_self=False) for how in ("sum", "prod", "mean", "amax")]
T.index_select(cube, 2, labels); T.index_add(a, 1, index[0], b, alpha=2)
T.index_fill(a, 1, labels, 3); T.index_copy(a, 1, labels, b[:, :3])
T.index_put(a, (order[:, 0], labels[:2]), v[:2])
a.index_put((index[0], index[0]), v, accumulate=True); T.take(a, ints)
T.take_along_dim(a, order[:1], 1); a.take_along_dim(index); T.masked_fill(a, mask, 9)
cube.masked_fill(mask[0], s); ints.masked_fill(mask, 1); T.masked_scatter(a, mask, b)
""")

PRODUCTS = lines("""
T.matmul(a, m); a @ v; v @ m; v @ w; cube @ m; cube @ cube2; cube[:, None] @ cube2; v @ cube2
none @ m; ints @ counts.T; T.linalg.matmul(a, m); T.mm(a, m); T.bmm(cube, cube2); T.mv(a, v)
T.dot(v, w); T.outer(v, v3); T.inner(cube, a); T.addmm(a, b, square, beta=2, alpha=3)
T.addmm(v, a, square, beta=0); T.baddbmm(m[0], cube, cube2, alpha=0.5); T.tensordot(cube, m, 1)
T.tensordot(cube, cube2, ([0, 2], [0, 1])); T.kron(a, v3); T.cross(a, b, dim=0)
T.linalg.cross(a.T, b.T); T.cdist(cube, square); T.cdist(a, b, 1); T.einsum("ij,jk->ik", a, m)
T.einsum("ij,jk", a, m); T.einsum("ii", square); T.einsum("ii->i", square)
T.einsum("bhqd,bhkd->bhqk", q, k); T.einsum("...ij,...jk->...ik", cube[:, None], cube2)
T.einsum("i,j->ij", v, v3); T.einsum("ij,ij,j->i", [a, b, v]); T.einsum("b i j -> j b", cube)
T.einsum("ij,ij->j", a, column); T.einsum("ij,ij->", column, a); T.einsum(",i->i", s, v)
T.einsum("...j,j", cube, v); T.einsum("i...->i", cube); T.einsum("Ba,aA", a, m)
T.einsum("iji->j", q[0, :3, :, :3])
""")

CREATION = lines("""
T.tensor([np.float32(1), 2]), T.tensor([1.0, np.float64(2)]), a.is_sparse
T.zeros(2, 3), T.ones((2,), dtype=T.long), T.zeros(size=(1, 2)), T.ones(()), T.empty(2, 3).shape
T.full((2,), 3), T.full([2], 1.5), T.full((2,), True), T.full((2,), s.detach(), dtype=T.float32)
T.zeros_like(a), T.ones_like(ints), T.full_like(a, 2, dtype=T.int32), T.empty_like(a).shape
a.new_zeros(2), ints.new_ones((2, 1))
a.new_full((2,), 3), ints.new_tensor([1.5]), a.new_empty(2).shape
a.new([1, 2]), ints.new(2, 3).shape; T.eye(3), T.eye(2, 4, dtype=T.int64)
T.arange(5), T.arange(1, 8, 3), T.arange(5, 0, -2), T.arange(0, 1, 0.25), T.arange(3.0), T.arange(0)
T.arange(4, dtype=T.float), T.linspace(0, 1, 7), T.linspace(2, -2, 1), T.logspace(0, 2, 3)
T.linspace(s.detach(), 4, 5, dtype=T.float32); T.tensor([1, 2]), T.tensor([1.0, 2]), T.tensor(True)
T.tensor([]), T.tensor(3)
T.tensor(np.ones(2)), T.tensor([[1, 2]], dtype=T.half), T.tensor(range(3))
T.tensor([v[0].detach(), v[1:2].detach()][1:]); T.tensor([[x.detach() for x in v]]); T.as_tensor(a)
T.as_tensor([1, 2], dtype=T.float32)
T.from_numpy(np.arange(3, dtype=np.int16)), T.from_dlpack(np.ones(2))
T.Tensor([1, 2]), T.Tensor(np.ones(2))
T.Tensor(2, 3).shape, T.Tensor(4).shape, T.Tensor(a.size()).shape
T.FloatTensor([1]), T.DoubleTensor([1]), T.HalfTensor([1]), T.LongTensor([1.5]), T.IntTensor([1])
T.ByteTensor([1]), T.BoolTensor([1, 0]), T.LongTensor(2, 3).shape, isinstance(ints, T.LongTensor)
T.Size([3, 4]) == a.shape, T.result_type(ints, 1.5) == T.float32, T.get_default_dtype() == T.float32
[(f.eps, f.max, f.min, f.tiny, f.bits) for f in map(T.finfo, (T.half, T.bfloat16))]
[(f.eps, f.max, f.min, f.tiny, f.bits) for f in map(T.finfo, (T.float, T.double))]
[(i.max, i.min, i.bits) for i in map(T.iinfo, (T.uint8, T.short, T.int, T.long))]
a.clone().fill_(2), a.clone().zero_(), a.clone().copy_(v), ints.clone().copy_(a.detach())
""")

_WAVE = "line.flatten(1)"
_HANN = "T.hann_window(8, dtype=line.dtype)"
_SPECTRUM = f"T.stft({_WAVE}, 8, 2, window={_HANN}, return_complex=True)"
EXTRAS = lines(f"""
a.clone().unsqueeze_(1), column.clone().squeeze_(), a.clone().t_(), cube.clone().transpose_(0, 2)
ints.clone().resize_(2, 6), ints.clone().resize_(5), ints.clone().resize_as_(ints.T)
T.add(ints, 2, out=T.empty(3, 4)), T.cat([ints, counts], out=ints.new_empty(6, 4))
T.max(ints, 1, out=(labels.clone(), labels.clone())), T.arange(3, out=T.empty(3)), a.is_cpu
T.spmm(a, m), a.to_dense(), a.is_mps, a.is_xpu
T.sparse_coo_tensor(order, v, (3, 3)).to_dense()
T.linalg.cholesky(square @ square.T + 1), T.linalg.cholesky(cube @ cube.mT, upper=True)
T.linalg.solve_triangular(square, cube2, upper=False)
T.linalg.solve_triangular(square, a, upper=True, left=False, unitriangular=True)
T.linalg.solve_triangular(cube @ cube.mT, a, upper=True)
T.hann_window(7, dtype=T.double), T.hamming_window(6, False).half(), T.blackman_window(1)
{_SPECTRUM}.abs(), {_SPECTRUM}.real, T.abs({_SPECTRUM}[1].transpose(0, 1))
{_SPECTRUM}[:, 1:-1, 1:-1].angle(); T.view_as_real({_WAVE}[0, :19] * {_SPECTRUM}.conj())
T.stft({_WAVE}[0], 9, 3, 6, v6, False, normalized=True, onesided=False, return_complex=False)
T.stft({_WAVE}, 8, pad_mode="constant", return_complex=False)
T.istft({_SPECTRUM} * {_SPECTRUM}, 8, 2, window={_HANN})
T.istft(T.polar(cube2.exp(), cube2.flip(0)), 7, 3, 6, v6, normalized=True, length=9)
T.istft(T.view_as_complex(grid[0]), 4, 2, center=False)
""")

READ_VALUES = lines("""
T.sparse_coo_tensor(order, v).to_dense(); T.mul(ints, 2, out=T.empty(0))
a[mask]; cube[:, mask]; a[mask[:, 0]]; put(a, mask, b[mask]); T.masked_select(a, mask[0]); s.item()
T.nonzero(ints); mask.nonzero(as_tuple=True); T.argwhere(ties); T.where(mask); ints.tolist()
s[s > 9]; T.unique(counts); counts.unique(return_inverse=True, return_counts=True)
none.detach().unique(); T.unique(T.cat([index, order]), True, True, True, dim=0)
T.bincount(labels, minlength=6); index[0].bincount(v.detach()); a.repeat_interleave(labels, 0)
F.one_hot(labels)
T.allclose(a, a + 1e-9), a.allclose(b), T.equal(a, a), a.equal(b), a.equal(v), 3 in ints, 77 in ints
float(s.detach()), int(labels[0]), bool(mask[0, 1]), [5, 6, 7][labels[0]], f"{s:.2f}", len(a)
""")
"""Their results, or the shapes of those, depend on values, so they cannot be captured."""


def _in_place_forms(cases):
    """`x.clone().f_(…)` for the first `T.f(x, …)` of each function that has such a method."""
    forms = {}
    for case in cases:
        call = ast.parse(case, mode="eval").body
        if case.startswith("T.") and isinstance(call, ast.Call):
            name = f"{call.func.attr}_"
            if hasattr(tynx.Tensor, name) and name not in forms and name != "detach_":
                first, *rest = map(ast.unparse, call.args + call.keywords)
                forms[name] = f"({first}).clone().{name}({', '.join(rest)})"
    return list(forms.values())


CAPTURABLE = ELEMENTWISE + REDUCTIONS + SHAPES + INDEXING + PRODUCTS + CREATION + EXTRAS
IN_PLACE = _in_place_forms(CAPTURABLE)
