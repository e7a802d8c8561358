//! Kernels on 8-bit codes. Sums are exact on every instruction set.

pub mod codes;
mod depthwise;
mod filters;
mod image;
pub mod layer;
mod panels;
pub mod pool;
mod product;
mod sink;
