//! The tuned kernels. Each takes operands that `Op::infer` has passed, and that have elements.

pub mod adam;
pub mod attention;
pub mod conv;
pub mod copy;
pub mod elementwise;
pub mod epilogue;
pub mod gemm;
pub mod matmul;
pub mod movement;
pub mod pool;
pub mod random;
pub mod reduce;
pub mod rows;
mod thin;
mod window;
