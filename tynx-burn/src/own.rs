//! Optional primitives that an engine declares itself, beside their kernels.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use crate::{DType, Dims, Result, Spec, Specs, Window};

/// The settings of one call of a primitive, by name.
pub trait Settings {
    fn size(&self, name: &str) -> Result<usize>;
    fn dims(&self, name: &str) -> Result<Dims>;
    fn float(&self, name: &str) -> Result<f64>;
    fn flag(&self, name: &str) -> Result<bool>;
    fn text(&self, name: &str) -> Result<String>;

    fn dtype(&self, name: &str) -> Result<DType> {
        DType::from_name(&self.text(name)?)
    }

    fn window(&self) -> Result<Window> {
        Ok(Window {
            strides: self.dims("strides")?,
            pads_before: self.dims("pads_before")?,
            pads_after: self.dims("pads_after")?,
            dilations: self.dims("dilations")?,
        })
    }
}

/// A primitive with its settings, as [`Engine::own_op`](crate::Engine::own_op) read it.
pub trait OwnOp: Any + Debug + Send + Sync {
    fn name(&self) -> &'static str;

    /// The specs of the results. An error also means that the engine declines these operands.
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs>;

    /// The arithmetic, for operands that [`OwnOp::infer`] has passed.
    fn flops(&self, inputs: &[&Spec], output: &Spec) -> f64;
}

#[derive(Clone, Debug)]
pub struct Own(pub Arc<dyn OwnOp>);

impl PartialEq for Own {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
