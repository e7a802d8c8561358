//! What tynx's Rust backends share.
//!
//! A wheel implements [`Engine`], or takes [`BurnEngine`] for any Burn backend, and declares its
//! Python classes with [`python_classes!`]. This crate parses and checks every call before a kernel
//! sees it, runs graphs, and turns errors and panics into Python exceptions.

mod engine;
mod error;
#[cfg(feature = "burn")]
mod generic;
mod graph;
mod infer;
mod op;
mod own;
#[doc(hidden)]
pub mod python;
mod schedule;
mod sizes;
mod spec;

#[cfg(feature = "burn")]
pub use burn_backend;
pub use engine::{Array, Buffers, Engine, check_op};
pub use error::{Error, ErrorKind, Result, guard};
#[cfg(feature = "burn")]
pub use generic::{BurnBuffer, BurnEngine, Data};
pub use graph::{Graph, Node, Values};
pub use infer::Specs;
pub use op::{Binary, Combine, Compare, Gelu, Op, Reduce, Unary, Window};
pub use own::{Own, OwnOp, Settings};
pub use schedule::{Kernel, Run, Schedule, Step};
pub use sizes::{Extent, Extents};
pub use spec::{DType, Dims, MAX_RANK, Scalar, Spec, broadcast};
