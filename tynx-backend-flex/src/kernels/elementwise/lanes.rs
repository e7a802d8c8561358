//! The types that blocks of integers and of float64 are computed in.

use std::ops::Range;

use tynx_burn::{Binary, Compare, DType, Op, Result, Unary, ensure};

use super::Operand;
use crate::kernels::numbers::Number;

pub trait Lane: Number {
    /// Whether this dtype's elements are of this very type.
    fn is(dtype: DType) -> bool;

    /// # Safety
    /// `range` must lie in the operand's axis.
    unsafe fn load(operand: &Operand, range: Range<usize>, block: &mut [Self]);

    /// # Safety
    /// `to` must have room for as many elements of `dtype`.
    unsafe fn store(values: &[Self], to: *mut u8, dtype: DType);

    /// `dtype` is that of the last operand.
    fn compute(op: &Op, dtype: DType, operands: [&[Self]; 3], out: &mut [Self]) -> Result<()>;
}

/// Writes an expression of one or two operands, named by place, for each element.
macro_rules! each {
    ($out:ident, $operands:ident, |$a:ident| $result:expr) => {
        for (out, &$a) in $out.iter_mut().zip($operands[0]) {
            *out = Self::from($result);
        }
    };
    ($out:ident, $operands:ident, |$a:ident, $b:ident| $result:expr) => {
        for (out, (&$a, &$b)) in $out.iter_mut().zip($operands[0].iter().zip($operands[1])) {
            *out = Self::from($result);
        }
    };
}

macro_rules! lane {
    ($lane:ty, $own:pat, loads $($dtype:pat => $type:ty),+; $others:ident) => {
        impl Lane for $lane {
            #[inline(always)]
            fn is(dtype: DType) -> bool {
                matches!(dtype, $own)
            }

            #[inline(always)]
            unsafe fn load(operand: &Operand, range: Range<usize>, block: &mut [Self]) {
                for (position, offset, len) in operand.axis.runs(range) {
                    let to = &mut block[position..position + len];
                    match operand.dtype {
                        $($dtype => {
                            let from = operand.start.0.cast::<$type>().wrapping_offset(offset);
                            // SAFETY: each element read is in this run of the axis.
                            let read = |at: isize| Self::from(unsafe { *from.offset(at) });
                            match operand.axis.step {
                                0 => to.fill(read(0)),
                                1 => for (i, to) in to.iter_mut().enumerate() {
                                    *to = read(i as isize);
                                },
                                step => for (i, to) in to.iter_mut().enumerate() {
                                    *to = read(i as isize * step);
                                },
                            }
                        })+
                        dtype => unreachable!("{dtype} has another lane"),
                    }
                }
            }

            #[inline(always)]
            unsafe fn store(values: &[Self], to: *mut u8, dtype: DType) {
                macro_rules! convert {
                    ($to:ty) => {
                        for (i, &value) in values.iter().enumerate() {
                            // SAFETY: the caller vouches for the room.
                            unsafe { *to.cast::<$to>().add(i) = value as $to };
                        }
                    };
                }
                match dtype {
                    DType::Bool | DType::U8 => convert!(u8),
                    DType::I8 => convert!(i8),
                    DType::I16 => convert!(i16),
                    DType::U16 => convert!(u16),
                    DType::I32 => convert!(i32),
                    DType::U32 => convert!(u32),
                    DType::I64 => convert!(i64),
                    DType::F32 => convert!(f32),
                    DType::F64 => convert!(f64),
                    _ => unreachable!("no lane stores {dtype}"),
                }
            }

            #[inline(always)]
            fn compute(op: &Op, dtype: DType, x: [&[Self]; 3], out: &mut [Self]) -> Result<()> {
                match op {
                    Op::Cast { dtype: DType::Bool } => each!(out, x, |a| a != Self::ZERO),
                    Op::Cast { .. } => out.copy_from_slice(x[0]),
                    Op::Binary(Binary::Add) => each!(out, x, |a, b| a.plus(b)),
                    Op::Binary(Binary::Mul) => each!(out, x, |a, b| a.times(b)),
                    Op::Binary(Binary::Maximum) => each!(out, x, |a, b| a.greater(b)),
                    Op::Binary(Binary::Minimum) => each!(out, x, |a, b| a.lesser(b)),
                    Op::Compare(Compare::Eq) => each!(out, x, |a, b| a == b),
                    Op::Compare(Compare::Lt) => each!(out, x, |a, b| a < b),
                    Op::Compare(Compare::Le) => each!(out, x, |a, b| a <= b),
                    Op::Where => {
                        let choices = x[0].iter().zip(x[1].iter().zip(x[2]));
                        for (out, (&a, (&b, &c))) in out.iter_mut().zip(choices) {
                            *out = if a != Self::ZERO { b } else { c };
                        }
                    }
                    _ => $others!(op, dtype, x, out),
                }
                Ok(())
            }
        }
    };
}

macro_rules! of_integers {
    ($op:ident, $dtype:ident, $x:ident, $out:ident) => {{
        if let Op::Binary(kind @ (Binary::Div | Binary::Rem)) = $op {
            ensure!(!$x[1].contains(&0), ZeroDivision, "integer division by zero");
            let least = $dtype.int_range().0 as Self;
            let pairs = $x[0].iter().zip($x[1]);
            let overflows = pairs.fold(false, |any, (&a, &b)| any | (a == least) & (b == !0));
            let fits = *kind == Binary::Rem || least == 0 || !overflows;
            ensure!(fits, Overflow, "{least} / -1 does not fit {}", $dtype);
        }
        // In a dtype narrower than its lane, a count past its own width shifts every bit out as well.
        let (is_short, top) = (|count: Self| (count as u64) < Self::BITS.into(), Self::BITS - 1);
        match $op {
            Op::Unary(Unary::Neg) => each!($out, $x, |a| a.wrapping_neg()),
            Op::Unary(Unary::Abs) => each!($out, $x, |a| a.abs_diff(0) as Self),
            Op::Unary(Unary::BitwiseNot) if $dtype.is_int() => each!($out, $x, |a| !a),
            Op::Binary(Binary::Sub) => each!($out, $x, |a, b| a.wrapping_sub(b)),
            // Up to 32 bits a quotient of doubles truncates to the exact one, and it vectorises.
            Op::Binary(Binary::Div) if Self::BITS <= 32 => each!($out, $x, |a, b| {
                // SAFETY: the divisor is not zero and the quotient fits, as was checked above.
                unsafe { (a as f64 / b as f64).to_int_unchecked::<Self>() }
            }),
            Op::Binary(Binary::Div) => each!($out, $x, |a, b| a / b),
            Op::Binary(Binary::Rem) => each!($out, $x, |a, b| a.wrapping_rem(b)),
            Op::Binary(Binary::BitwiseAnd) => each!($out, $x, |a, b| a & b),
            Op::Binary(Binary::BitwiseOr) => each!($out, $x, |a, b| a | b),
            Op::Binary(Binary::BitwiseXor) => each!($out, $x, |a, b| a ^ b),
            Op::Binary(Binary::ShiftLeft) => {
                each!($out, $x, |a, b| if is_short(b) { a << b } else { 0 })
            }
            Op::Binary(Binary::ShiftRight) => {
                each!($out, $x, |a, b| if is_short(b) { a >> b } else { a >> top >> 1 })
            }
            _ => unreachable!("{} does not take {}", $op.name(), $dtype),
        }
    }};
}

macro_rules! of_floats {
    ($op:ident, $dtype:ident, $x:ident, $out:ident) => {
        match $op {
            Op::Unary(Unary::Neg) => each!($out, $x, |a| -a),
            Op::Unary(Unary::Abs) => each!($out, $x, |a| a.abs()),
            Op::Unary(Unary::Exp) => each!($out, $x, |a| a.exp()),
            Op::Unary(Unary::Log) => each!($out, $x, |a| a.ln()),
            Op::Unary(Unary::Log1p) => each!($out, $x, |a| a.ln_1p()),
            Op::Unary(Unary::Sqrt) => each!($out, $x, |a| a.sqrt()),
            Op::Unary(Unary::Sin) => each!($out, $x, |a| a.sin()),
            Op::Unary(Unary::Cos) => each!($out, $x, |a| a.cos()),
            Op::Unary(Unary::Tanh) => each!($out, $x, |a| a.tanh()),
            Op::Unary(Unary::Floor) => each!($out, $x, |a| a.floor()),
            Op::Unary(Unary::Round) => each!($out, $x, |a| a.round_ties_even()),
            Op::Binary(Binary::Sub) => each!($out, $x, |a, b| a - b),
            Op::Binary(Binary::Div) => each!($out, $x, |a, b| a / b),
            Op::Binary(Binary::Rem) => each!($out, $x, |a, b| a % b),
            Op::Binary(Binary::Pow) => each!($out, $x, |a, b| a.powf(b)),
            Op::Binary(Binary::Atan2) => each!($out, $x, |a, b| a.atan2(b)),
            _ => unreachable!("{} does not take {}", $op.name(), $dtype),
        }
    };
}

// Each loads bools too, for `where`.
lane!(u8, DType::Bool | DType::U8, loads DType::Bool | DType::U8 => u8; of_integers);
lane!(i32, DType::I32, loads DType::Bool => u8, DType::I8 => i8, DType::I16 => i16, DType::U16 => u16, DType::I32 => i32; of_integers);
lane!(i64, DType::I64, loads DType::Bool => u8, DType::U32 => u32, DType::I64 => i64; of_integers);
lane!(f64, DType::F64, loads DType::Bool => u8, DType::F32 => f32, DType::F64 => f64; of_floats);
