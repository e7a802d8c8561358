//! The 16-bit floats, converted without branches or calls so that loops over them vectorise.

/// What float32's exponent bias exceeds float16's by, in place.
const REBIAS: u32 = (127 - 15) << 23;
const LEAST_NORMAL: f32 = 1.0 / (1 << 14) as f32;
/// The least magnitude that rounds to infinity.
const OVERFLOW: f32 = 65520.0;

#[inline(always)]
pub fn from_f16(bits: u16) -> f32 {
    let (sign, size) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7FFF));
    let magnitude = match size {
        ..0x0400 => (size as i32 as f32 / (1 << 24) as f32).to_bits(),
        0x0400..0x7C00 => (size << 13) + REBIAS,
        _ => (size << 13) + 2 * REBIAS,
    };
    f32::from_bits(sign | magnitude)
}

/// Drops the low `count` bits, with ties to even.
#[inline(always)]
fn round_off(bits: u32, count: u32) -> u32 {
    bits.wrapping_add((1 << (count - 1)) - 1 + ((bits >> count) & 1)) >> count
}

#[inline(always)]
pub fn to_f16(value: f32) -> u16 {
    let size = value.abs();
    let magnitude = if size < LEAST_NORMAL {
        // Beside a half, the last place is that of float16's subnormals, so the addition rounds.
        (size + 0.5).to_bits() - 0.5f32.to_bits()
    } else if size < OVERFLOW {
        round_off(size.to_bits() - REBIAS, 13)
    } else if size.is_nan() {
        0x7E00
    } else {
        0x7C00
    };
    ((value.to_bits() >> 16) & 0x8000 | magnitude) as u16
}

#[inline(always)]
pub fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[inline(always)]
pub fn to_bf16(value: f32) -> u16 {
    if value.is_nan() { 0x7FC0 } else { round_off(value.to_bits(), 16) as u16 }
}
