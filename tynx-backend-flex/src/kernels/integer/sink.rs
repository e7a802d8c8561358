//! How the real numbers that a kernel computes leave it: as codes, or as floats.

use std::ptr;

use tynx_burn::{DType, Result, Settings, ensure};

use crate::simd::ints::Ints;
use crate::tensor::Tensor;

pub fn code(settings: &dyn Settings, name: &str) -> Result<f32> {
    let code = settings.size(name)?;
    ensure!(code < 256, Value, "expected {name} from 0 to 255, got {code}");
    Ok(code as f32)
}

#[derive(Clone, Copy, Debug)]
pub struct Output {
    pub dtype: DType,
    low: f32,
    high: f32,
    zero: i32,
}

impl Output {
    /// Sums as they are.
    pub const SUMS: Self = Self { dtype: DType::I32, low: 0.0, high: 0.0, zero: 0 };

    pub fn parse(settings: &dyn Settings) -> Result<Self> {
        let (dtype, zero) = (settings.dtype("dtype")?, code(settings, "zero")?);
        let (low, high) = (settings.float("low")? as f32, settings.float("high")? as f32);
        let is_code = |bound: f32| bound.fract() == 0.0 && (0.0..=255.0).contains(&(bound + zero));
        ensure!(
            low <= high
                && (dtype == DType::F32 || dtype == DType::U8 && is_code(low) && is_code(high)),
            Value,
            "expected float32, or uint8 and bounds that it holds; got {dtype}, {low} and {high}"
        );
        Ok(Self { dtype, low, high, zero: zero as i32 })
    }
}

/// How a result is added to a tensor of codes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Joining {
    rounds: bool,
    own_low: f32,
    own_high: f32,
    own_gain: f32,
    gain: f32,
    zero: f32,
}

impl Joining {
    pub fn parse(settings: &dyn Settings) -> Result<Self> {
        let float = |name| settings.float(name).map(|value| value as f32);
        Ok(Self {
            rounds: settings.flag("rounds")?,
            own_low: float("own_low")?,
            own_high: float("own_high")?,
            own_gain: float("own_gain")?,
            gain: float("residual_gain")?,
            zero: code(settings, "residual_zero")?,
        })
    }
}

/// What a kernel is compiled to know of its sink, so that its loop has no branch.
pub type Kind = u8;
pub const ANY: Kind = 0;
pub const CODES: Kind = 1;
pub const JOINED_CODES: Kind = 2;
pub const FLOATS: Kind = 3;

/// A dense result that tasks fill, and perhaps a residual of the same layout.
#[derive(Clone, Copy)]
pub struct Sink {
    out: *mut u8,
    output: Output,
    residual: *const u8,
    joining: Joining,
}

// SAFETY: it holds only addresses, and using them takes an `unsafe` block.
unsafe impl Sync for Sink {}

impl Sink {
    pub fn new(result: &Tensor, output: Output, residual: Option<(&Tensor, Joining)>) -> Self {
        let (residual, joining) = residual
            .map_or((ptr::null(), Joining::default()), |(codes, how)| {
                (codes.ptr::<u8>().cast_const(), how)
            });
        Self { out: result.ptr(), output, residual, joining }
    }

    #[inline(always)]
    pub fn kind(&self) -> Kind {
        match (self.output.dtype, self.residual.is_null()) {
            (DType::U8, true) => CODES,
            (DType::U8, false) => JOINED_CODES,
            (DType::F32, true) => FLOATS,
            _ => ANY,
        }
    }

    /// Writes `count` elements from `at` on, or a vector's if that is fewer.
    ///
    /// # Safety
    /// They must lie in the result, and be the calling task's alone. `KIND` is `ANY` or the sink's.
    #[inline(always)]
    pub unsafe fn put<V: Ints, const KIND: Kind>(&self, mut x: V, at: usize, count: usize) {
        let (Output { dtype, low, high, zero }, how) = (self.output, &self.joining);
        // SAFETY: the caller vouches for the elements, and the residual is laid out alike.
        unsafe {
            if KIND == JOINED_CODES || KIND == ANY && !self.residual.is_null() {
                if how.rounds {
                    x = x.round().at_least(V::splat(how.own_low)).min(V::splat(how.own_high));
                }
                let other = V::load_bytes(self.residual.add(at), count).to_floats();
                let other = (other - V::splat(how.zero)) * V::splat(how.gain);
                x = x.mul_add(V::splat(how.own_gain), other);
            }
            if KIND == CODES || KIND == JOINED_CODES || KIND == ANY && dtype == DType::U8 {
                let steps = x.at_least(V::splat(low)).min(V::splat(high)).to_ints();
                steps.add_ints(V::splat_int(zero)).store_bytes(self.out.add(at), count);
            } else {
                let x = V::splat(high).min(V::splat(low).max(x));
                x.store_up_to(self.out.cast::<f32>().add(at), count);
            }
        }
    }

    /// As [`Sink::put`], for `i32` sums that take a scale and a bias unless they leave as they are.
    ///
    /// # Safety
    /// As for [`Sink::put`].
    #[inline(always)]
    pub unsafe fn put_sums<V: Ints, const KIND: Kind>(
        &self,
        sums: V,
        (scale, bias): (V, V),
        at: usize,
        count: usize,
    ) {
        // SAFETY: the caller vouches for the elements.
        unsafe {
            if KIND == ANY && self.output.dtype == DType::I32 {
                return sums.store_up_to(self.out.cast::<f32>().add(at), count);
            }
            self.put::<V, KIND>(sums.to_floats().mul_add(scale, bias), at, count);
        }
    }
}
