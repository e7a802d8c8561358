//! Kernels for float64 and the usual integers: plain loops, written once for any [`Number`].

pub mod matmul;
pub mod reduce;

use tynx_burn::DType;

use crate::memory::Element;

/// Integers wrap, and NaN propagates.
pub trait Number: Element + Default + PartialOrd {
    const ZERO: Self;
    const ONE: Self;
    const LEAST: Self;
    const GREATEST: Self;

    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// Rises with the value. NaN is the greatest, and the zeros are equal.
    fn rank(self) -> u64;

    #[inline(always)]
    fn is_unordered(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    #[inline(always)]
    fn greater(self, other: Self) -> Self {
        if (self < other) | other.is_unordered() { other } else { self }
    }

    #[inline(always)]
    fn lesser(self, other: Self) -> Self {
        if (other < self) | other.is_unordered() { other } else { self }
    }
}

macro_rules! number {
    ($type:ty, $least:expr, $greatest:expr, $plus:expr, $times:expr, $rank:expr) => {
        impl Number for $type {
            const ZERO: Self = 0 as Self;
            const ONE: Self = 1 as Self;
            const LEAST: Self = $least;
            const GREATEST: Self = $greatest;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }

            #[inline(always)]
            fn rank(self) -> u64 {
                $rank(self)
            }
        }
    };
    ($type:ty) => {
        number!($type, Self::MIN, Self::MAX, Self::wrapping_add, Self::wrapping_mul, |x: Self| {
            u64::from(x.abs_diff(Self::MIN))
        });
    };
}

number!(u8);
number!(i32);
number!(i64);
number!(f64, f64::NEG_INFINITY, f64::INFINITY, |a, b| a + b, |a, b| a * b, |x: f64| {
    let bits = (x + 0.0).to_bits();
    if x.is_nan() { u64::MAX } else { bits ^ ((bits as i64 >> 63) as u64 | 1 << 63) }
});

pub fn takes(dtype: DType) -> bool {
    matches!(dtype, DType::U8 | DType::I32 | DType::I64 | DType::F64)
}

/// Calls a generic function with the type of a dtype that [`takes`] admits.
macro_rules! by_number {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype {
            tynx_burn::DType::U8 => $function::<u8>($($argument),*),
            tynx_burn::DType::I32 => $function::<i32>($($argument),*),
            tynx_burn::DType::I64 => $function::<i64>($($argument),*),
            _ => $function::<f64>($($argument),*),
        }
    };
}

pub(crate) use by_number;
