//! The functions of a chain, each a vectorised loop over floats. A bool is 0.0 or 1.0.

use tynx_burn::{Binary, Compare, DType, Gelu, Op, Unary};

use super::series;
use crate::simd::{Simd, math, vectorized};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    Identity,
    IsNonzero,
    Unary(Unary),
    Binary(Binary),
    Compare(Compare),
    Where,
    ReluBackward,
    Gelu(Gelu),
    GeluBackward(Gelu),
}

/// Whether a chain can hold values of this dtype between its functions.
pub fn is_held(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::Bool)
}

/// Whether a chain can convert this dtype as it loads or stores.
fn is_converted(dtype: DType) -> bool {
    dtype.is_half() || matches!(dtype, DType::U8 | DType::I8 | DType::I32 | DType::I64)
}

impl Function {
    /// The function for `op`, whose last operand has `dtype`.
    #[inline]
    pub fn of(op: &Op, dtype: DType) -> Option<Self> {
        Some(match *op {
            Op::Cast { dtype: DType::Bool } if is_held(dtype) || is_converted(dtype) => {
                Self::IsNonzero
            }
            Op::Cast { dtype: DType::F32 } if is_held(dtype) || is_converted(dtype) => {
                Self::Identity
            }
            _ if !is_held(dtype) && !dtype.is_half() => return None,
            Op::Cast { dtype } if is_converted(dtype) => Self::Identity,
            Op::Unary(kind) => Self::Unary(kind),
            Op::Binary(kind) => Self::Binary(kind),
            Op::Compare(kind) => Self::Compare(kind),
            Op::Where => Self::Where,
            Op::ReluBackward => Self::ReluBackward,
            Op::Gelu(kind) => Self::Gelu(kind),
            Op::GeluBackward(kind) => Self::GeluBackward(kind),
            _ => return None,
        })
    }

    /// The cost of one element, in additions.
    pub fn cost(self) -> usize {
        match self {
            Self::Binary(Binary::Rem) => 32,
            Self::Unary(Unary::Log1p) | Self::Binary(Binary::Atan2) => 8,
            Self::Unary(Unary::Log | Unary::Sin | Unary::Cos) | Self::Binary(Binary::Pow) => 8,
            Self::Unary(Unary::Exp | Unary::Tanh | Unary::Erf | Unary::Sigmoid) => 4,
            Self::Gelu(_) | Self::GeluBackward(_) => 4,
            _ => 1,
        }
    }
}

/// Copies `count` elements. When that is `usual`, a constant, it takes no call.
///
/// # Safety
/// As for `copy_nonoverlapping`.
#[inline(always)]
unsafe fn copy_run(from: *const f32, to: *mut f32, count: usize, usual: usize) {
    // SAFETY: either branch copies `count` elements.
    unsafe {
        match count == usual {
            true => from.copy_to_nonoverlapping(to, usual),
            false => from.copy_to_nonoverlapping(to, count),
        }
    }
}

vectorized!(pub unsafe fn apply(function: Function, operands: &[*const f32; 3], out: *mut f32, len: usize) = apply_with);

/// Writes `function` of `len` elements of each operand to `out`, which may be one of them.
///
/// # Safety
/// Each operand that `function` takes must have `len` readable elements, and `out` as many writable.
#[inline(always)]
unsafe fn apply_with<V: Simd>(
    function: Function,
    operands: &[*const f32; 3],
    out: *mut f32,
    len: usize,
) {
    let operands = *operands;
    macro_rules! vectors {
        (|$($x:ident),+| $result:expr) => {{
            let [$($x),+, ..] = operands;
            let mut i = 0;
            while i + V::LANES <= len {
                // SAFETY: a whole vector lies below `len`.
                unsafe {
                    $(let $x = V::load($x.add(i));)+
                    $result.store(out.add(i));
                }
                i += V::LANES;
            }
            if i < len {
                // SAFETY: only the elements below `len` are touched.
                unsafe {
                    $(let $x = V::load_partial($x.add(i), len - i);)+
                    $result.store_partial(out.add(i), len - i);
                }
            }
        }};
    }
    macro_rules! scalars {
        (|$($x:ident),+| $result:expr) => {{
            let [$($x),+, ..] = operands;
            for i in 0..len {
                // SAFETY: `i` is below `len`.
                unsafe {
                    $(let $x = *$x.add(i);)+
                    *out.add(i) = $result;
                }
            }
        }};
    }
    // `$fast` for whole runs, and then `$slow` for any elements that lie outside its `$domain`.
    macro_rules! series {
        (|$($x:ident),+| $domain:expr, $fast:expr, $slow:expr) => {{
            const RUN: usize = 32;
            let [$($x),+, ..] = operands;
            for start in (0..len).step_by(RUN) {
                let (count, mut results, mut inside) = (RUN.min(len - start), [0.0f32; RUN], true);
                $(let $x = {
                    let mut run = [1.0f32; RUN];
                    // SAFETY: these elements lie below `len`, and the run has room for them.
                    unsafe { copy_run($x.add(start), run.as_mut_ptr(), count, RUN) };
                    run
                };)+
                for i in 0..RUN {
                    $(let $x = $x[i];)+
                    results[i] = $fast;
                    inside &= $domain;
                }
                for i in 0..if inside { 0 } else { count } {
                    $(let $x = $x[i];)+
                    results[i] = if $domain { results[i] } else { $slow };
                }
                // SAFETY: as above.
                unsafe { copy_run(results.as_ptr(), out.add(start), count, RUN) };
            }
        }};
    }
    let (zero, one) = (V::zero(), V::splat(1.0));
    match function {
        Function::Identity => vectors!(|x| x),
        Function::IsNonzero => vectors!(|x| V::select(x.eq(zero), zero, one)),
        Function::Unary(kind) => match kind {
            Unary::Neg => vectors!(|x| x * V::splat(-1.0)),
            Unary::Abs => vectors!(|x| x.abs()),
            Unary::Exp => vectors!(|x| math::exp(x)),
            Unary::Log => {
                series!(|x| series::is_positive(x), series::logarithm::<V>(x) as f32, x.ln())
            }
            Unary::Log1p => series!(
                |x| series::is_positive(1.0 + x),
                series::logarithm_past_one::<V>(x),
                x.ln_1p()
            ),
            Unary::Sqrt => vectors!(|x| x.sqrt()),
            Unary::Sin => series!(|x| series::is_angle(x), series::sine::<V>(x, 0.0), x.sin()),
            Unary::Cos => series!(|x| series::is_angle(x), series::sine::<V>(x, 0.5), x.cos()),
            Unary::Tanh => vectors!(|x| math::tanh(x)),
            Unary::Erf => vectors!(|x| math::erf(x)),
            Unary::Floor => vectors!(|x| x.floor()),
            Unary::Round => vectors!(|x| x.round()),
            Unary::BitwiseNot => vectors!(|x| one - x),
            Unary::Relu => vectors!(|x| zero.max(x)),
            Unary::Sigmoid => vectors!(|x| math::sigmoid(x)),
        },
        Function::Binary(kind) => match kind {
            Binary::Add => vectors!(|a, b| a + b),
            Binary::Sub => vectors!(|a, b| a - b),
            Binary::Mul | Binary::BitwiseAnd => vectors!(|a, b| a * b),
            Binary::Div => vectors!(|a, b| a / b),
            Binary::Rem => scalars!(|a, b| a % b),
            Binary::Maximum | Binary::BitwiseOr => vectors!(|a, b| a.maximum(b)),
            Binary::Minimum => vectors!(|a, b| a.minimum(b)),
            Binary::BitwiseXor => vectors!(|a, b| (a - b).abs()),
            Binary::Atan2 => vectors!(|a, b| series::angle(a, b)),
            Binary::Pow => {
                // SAFETY: the second operand has `len` elements, and this is not used past a write.
                let exponents = unsafe { std::slice::from_raw_parts(operands[1], len) };
                let all = |power: f32| {
                    exponents.iter().fold(true, |all, &exponent| all & (exponent == power))
                };
                if all(2.0) {
                    vectors!(|x| x * x)
                } else if all(3.0) {
                    vectors!(|x| x * x * x)
                } else {
                    series!(
                        |a, b| series::is_positive(a) & b.is_finite() & (b != 2.0) & (b != 3.0),
                        series::power::<V>(a, b),
                        match b {
                            2.0 => a * a,
                            3.0 => a * a * a,
                            _ => a.powf(b),
                        }
                    )
                }
            }
            Binary::ShiftLeft | Binary::ShiftRight => unreachable!("a chain holds no integers"),
        },
        Function::Compare(Compare::Eq) => vectors!(|a, b| V::select(a.eq(b), one, zero)),
        Function::Compare(Compare::Lt) => vectors!(|a, b| V::select(a.lt(b), one, zero)),
        Function::Compare(Compare::Le) => vectors!(|a, b| V::select(a.le(b), one, zero)),
        Function::Where => vectors!(|condition, a, b| V::select(condition.eq(zero), b, a)),
        Function::ReluBackward => vectors!(|g, y| V::select(zero.lt(y), g, zero)),
        Function::Gelu(Gelu::Erf) => vectors!(|x| math::gelu(x)),
        Function::Gelu(Gelu::Tanh) => vectors!(|x| math::gelu_tanh(x)),
        Function::GeluBackward(Gelu::Erf) => vectors!(|g, x| g * math::gelu_slope(x)),
        Function::GeluBackward(Gelu::Tanh) => vectors!(|g, x| g * math::gelu_tanh_slope(x)),
    }
}
