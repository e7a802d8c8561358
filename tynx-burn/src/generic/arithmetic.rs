//! Elementwise arithmetic and matrix products. The operands of a binary one have one shape.

use burn_backend::{self as burn, Backend};

use super::BurnEngine;
use super::data::{Data, zip};
use crate::{Binary, Compare, DType, Result, Unary, ensure};

impl<B: Backend> BurnEngine<B> {
    pub(super) fn unary(&self, kind: Unary, x: Data<B>, dtype: DType) -> Data<B> {
        let function = match kind {
            Unary::Neg if dtype.is_int() => return zip!(self.like(&x, 0), x, float_sub, int_sub),
            Unary::Abs if dtype.is_int() => {
                let negative = self.is_negative(&x);
                return x.clone().replace(negative, self.unary(Unary::Neg, x, dtype));
            }
            Unary::BitwiseNot if dtype == DType::Bool => return self.bools(self.equals(&x, 0)),
            Unary::BitwiseNot => return Data::Int(B::bitwise_not(x.int())),
            Unary::Neg => B::float_neg,
            Unary::Abs => B::float_abs,
            Unary::Exp => B::float_exp,
            Unary::Log => B::float_log,
            Unary::Log1p => B::float_log1p,
            Unary::Sqrt => B::float_sqrt,
            Unary::Sin => B::float_sin,
            Unary::Cos => B::float_cos,
            Unary::Tanh => B::float_tanh,
            Unary::Erf => B::float_erf,
            Unary::Floor => B::float_floor,
            Unary::Round => B::float_round,
            Unary::Relu | Unary::Sigmoid => unreachable!("optional primitives are not accepted"),
        };
        Data::Float(function(x.float()))
    }

    pub(super) fn binary(
        &self,
        kind: Binary,
        a: Data<B>,
        b: Data<B>,
        dtype: DType,
    ) -> Result<Data<B>> {
        Ok(match kind {
            Binary::Add => zip!(a, b, float_add, int_add),
            Binary::Sub => zip!(a, b, float_sub, int_sub),
            Binary::Mul => zip!(a, b, float_mul, int_mul),
            Binary::Div | Binary::Rem if dtype.is_int() => self.divide_ints(kind, a, b, dtype)?,
            Binary::Div => Data::Float(B::float_div(a.float(), b.float())),
            Binary::Rem => self.fmod(a, b),
            Binary::Maximum | Binary::Minimum => {
                let (low, high) = if kind == Binary::Maximum { (&a, &b) } else { (&b, &a) };
                let better = low.compare(Compare::Lt, high, self.mask);
                a.replace(b.nans(self.mask).into_iter().fold(better, B::bool_or), b)
            }
            Binary::Pow => Data::Float(B::float_powf(a.float(), b.float())),
            Binary::Atan2 => Data::Float(B::float_atan2(a.float(), b.float())),
            Binary::BitwiseAnd => Data::Int(B::bitwise_and(a.int(), b.int())),
            Binary::BitwiseOr => Data::Int(B::bitwise_or(a.int(), b.int())),
            Binary::BitwiseXor => Data::Int(B::bitwise_xor(a.int(), b.int())),
            Binary::ShiftLeft | Binary::ShiftRight => self.shift(kind, a, b, dtype),
        })
    }

    fn divide_ints(
        &self,
        kind: Binary,
        a: Data<B>,
        mut b: Data<B>,
        dtype: DType,
    ) -> Result<Data<B>> {
        ensure!(!self.any(self.equals(&b, 0))?, ZeroDivision, "integer division by zero");
        if dtype.is_signed_int() {
            let (least, minus_one) = (dtype.int_range().0, self.equals(&b, -1));
            if kind == Binary::Div {
                let overflows = self.any(B::bool_and(minus_one, self.equals(&a, least)))?;
                ensure!(!overflows, Overflow, "{least} / -1 does not fit {dtype}");
            } else {
                b = b.fill(minus_one, burn::Scalar::Int(1));
            }
        }
        let (a, b) = (a.int(), b.int());
        let quotient = B::int_div(a.clone(), b.clone());
        // Burn's own remainder has the sign of the divisor.
        Ok(Data::Int(if kind == Binary::Div {
            quotient
        } else {
            B::int_sub(a, B::int_mul(quotient, b))
        }))
    }

    fn fmod(&self, a: Data<B>, b: Data<B>) -> Data<B> {
        let [dividend, divisor] = [a.clone(), b].map(|x| B::float_abs(x.float()));
        let whole = B::float_lower(dividend.clone(), divisor.clone(), self.mask);
        let magnitude = B::float_remainder(dividend, divisor);
        let negated = Data::Float(B::float_neg(magnitude.clone()));
        Data::Float(magnitude).replace(self.is_negative(&a), negated).replace(whole, a)
    }

    fn shift(&self, kind: Binary, x: Data<B>, count: Data<B>, dtype: DType) -> Data<B> {
        let top = self.like(&count, 8 * dtype.size() as i128 - 1);
        let outside =
            B::bool_or(self.is_negative(&count), top.compare(Compare::Lt, &count, self.mask));
        let count = count.replace(outside.clone(), top).int();
        let shift =
            if kind == Binary::ShiftLeft { B::bitwise_left_shift } else { B::bitwise_right_shift };
        let shifted = Data::Int(shift(x.int(), count));
        // An arithmetic shift by the top count has already left only copies of the sign.
        if kind == Binary::ShiftRight && dtype.is_signed_int() {
            shifted
        } else {
            shifted.fill(outside, burn::Scalar::Int(0))
        }
    }
}

pub(super) fn matmul<B: Backend>(a: Data<B>, b: Data<B>, shape: &[usize]) -> Data<B> {
    let [a, b] = [a, b].map(|x| match x.dtype() {
        // Burn multiplies only wide signed integers, and the low bits come out the same.
        dtype if dtype.is_float() || dtype == burn::DType::I32 => x.with_rank(shape.len()),
        _ => x.cast(burn::DType::I64).with_rank(shape.len()),
    });
    zip!(a, b, float_matmul, int_matmul)
}
