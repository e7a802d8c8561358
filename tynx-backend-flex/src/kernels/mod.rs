//! The tuned kernels. Each takes operands that `Op::infer` has passed, and that have elements.

pub mod adam;
pub mod attention;
pub mod bfloat;
pub mod blocks;
pub mod channels;
pub mod columns;
pub mod concat;
pub mod conv;
pub mod copy;
pub mod decoder;
pub mod elementwise;
pub mod epilogue;
pub mod forest;
pub mod gemm;
pub mod indices;
pub mod integer;
pub mod matmul;
pub mod movement;
pub mod pool;
pub mod random;
pub mod ranking;
pub mod recurrent;
pub mod reduce;
pub mod rows;
pub mod scan;
mod thin;
mod window;
