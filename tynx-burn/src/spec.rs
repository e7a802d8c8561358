//! Dtypes, shapes and scalars.

use std::fmt;

use smallvec::SmallVec;

use crate::{Result, bail, ensure};

pub const MAX_RANK: usize = 32;

/// A shape, or one number for each of some axes.
pub type Dims = SmallVec<[usize; 6]>;

/// Copies `sizes` without the call of `memcpy` that `from_slice` makes.
#[inline]
pub(crate) fn dims(sizes: &[usize]) -> Dims {
    match sizes.len() {
        len @ ..=6 => {
            Dims::from_buf_and_len(std::array::from_fn(|i| if i < len { sizes[i] } else { 0 }), len)
        }
        _ => Dims::from_slice(sizes),
    }
}

macro_rules! dtypes {
    ($($variant:ident $name:literal $size:literal),+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum DType { $($variant),+ }

        impl DType {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),+ }
            }

            /// The bytes of one element in a host array.
            #[inline]
            pub fn size(self) -> usize {
                match self { $(Self::$variant => $size),+ }
            }

            pub fn from_name(name: &str) -> Result<Self> {
                match name {
                    $($name => Ok(Self::$variant),)+
                    _ => bail!(Type, "unknown dtype {name:?}"),
                }
            }
        }
    };
}

dtypes!(
    Bool "bool" 1, I8 "int8" 1, I16 "int16" 2, I32 "int32" 4, I64 "int64" 8,
    U8 "uint8" 1, U16 "uint16" 2, U32 "uint32" 4, U64 "uint64" 8,
    F16 "float16" 2, BF16 "bfloat16" 2, F32 "float32" 4, F64 "float64" 8
);

impl DType {
    #[inline]
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    #[inline]
    pub fn is_int(self) -> bool {
        !self.is_float() && self != Self::Bool
    }

    /// Whether it is a 16-bit float, which computes in float32.
    #[inline]
    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    pub fn is_signed_int(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }

    /// The least and the greatest value of an integer dtype.
    pub fn int_range(self) -> (i128, i128) {
        let count = 1i128 << (8 * self.size());
        if self.is_signed_int() { (-count / 2, count / 2 - 1) } else { (0, count - 1) }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The `value` of `full` and `pad`. A bool is 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    Int(i128),
    Float(f64),
}

impl Scalar {
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Int(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    pub fn to_i128(self) -> i128 {
        match self {
            Self::Int(value) => value,
            Self::Float(value) => value as i128,
        }
    }

    /// The value as one element of `dtype`: the first `dtype.size()` bytes, in native order.
    pub fn to_bytes(self, dtype: DType) -> [u8; 8] {
        let (float, int) = (self.to_f64(), self.to_i128());
        let mut bytes = [0; 8];
        let mut put = |element: &[u8]| bytes[..element.len()].copy_from_slice(element);
        match dtype {
            DType::Bool => put(&[u8::from(float != 0.0)]),
            DType::I8 | DType::U8 => put(&[int as u8]),
            DType::I16 | DType::U16 => put(&(int as u16).to_ne_bytes()),
            DType::I32 | DType::U32 => put(&(int as u32).to_ne_bytes()),
            DType::I64 | DType::U64 => put(&(int as u64).to_ne_bytes()),
            DType::F16 => put(&half::f16::from_f64(float).to_ne_bytes()),
            DType::BF16 => put(&half::bf16::from_f64(float).to_ne_bytes()),
            DType::F32 => put(&(float as f32).to_ne_bytes()),
            DType::F64 => put(&float.to_ne_bytes()),
        }
        bytes
    }
}

/// The shape and dtype of a value.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    pub shape: Dims,
    pub dtype: DType,
}

impl Clone for Spec {
    // The derived one grows the shape an element at a time.
    #[inline]
    fn clone(&self) -> Self {
        Self::new(&self.shape, self.dtype)
    }
}

impl Spec {
    #[inline]
    pub fn new(shape: &[usize], dtype: DType) -> Self {
        Self { shape: dims(shape), dtype }
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements. It cannot overflow once [`Spec::check`] has passed.
    #[inline]
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.count() * self.dtype.size()
    }

    /// Checks the rank, that no product of sizes overflows, and that the value fits `max_bytes`.
    #[inline]
    pub fn check(&self, max_bytes: usize) -> Result<()> {
        let rank = self.rank();
        ensure!(rank <= MAX_RANK, Value, "expected a rank of at most {MAX_RANK}, got {rank}");
        // Strides are products of the other sizes, so an empty value must not overflow either.
        let extent = self.shape.iter().try_fold(self.dtype.size(), |bytes, &size| {
            bytes.checked_mul(size.max(1)).filter(|&bytes| bytes <= isize::MAX as usize)
        });
        ensure!(extent.is_some(), Memory, "{self} is too large to address");
        let bytes = self.bytes();
        ensure!(
            bytes <= max_bytes,
            Memory,
            "{self} needs {bytes} bytes, and this device holds at most {max_bytes} in one buffer"
        );
        Ok(())
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape.as_slice())
    }
}

/// The shape that `a` and `b` broadcast to.
#[inline]
pub fn broadcast(a: &[usize], b: &[usize]) -> Result<Dims> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = dims(long);
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *size == 1 {
            *size = other;
        }
        ensure!(other == *size || other == 1, Value, "shapes {a:?} and {b:?} do not broadcast");
    }
    Ok(shape)
}
