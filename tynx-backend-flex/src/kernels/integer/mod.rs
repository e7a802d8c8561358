//! Kernels on 8-bit codes. Sums are exact on every instruction set.

pub mod codes;
mod depthwise;
mod ending;
mod filters;
mod image;
pub mod layer;
mod panels;
pub mod pool;
mod product;
mod rows;
mod sink;
#[cfg(target_arch = "x86_64")]
mod tiled;
