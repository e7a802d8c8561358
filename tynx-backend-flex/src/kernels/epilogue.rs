//! What a product or a convolution does to its result on the way out.

use std::ptr;

use tynx_burn::Result;

use super::elementwise::Function;
use super::gemm::Finish;
use super::gemm::activation::Activation;
use crate::tensor::Tensor;

/// The parts apply in the order of the fields.
#[derive(Default)]
pub struct Epilogue {
    /// One element for each column or channel.
    pub bias: Option<Tensor>,
    /// As many elements as the result, in its shape.
    pub residual: Option<Tensor>,
    pub activation: Activation,
    /// Only matrix products take one.
    pub function: Option<Function>,
}

impl Epilogue {
    /// Lays the operands out for a result that is dense in `order`. The finish points into `self`.
    #[inline]
    pub fn finish(&mut self, order: &[usize]) -> Result<Finish> {
        if let Some(bias) = self.bias.take_if(|bias| !bias.is_contiguous()) {
            self.bias = Some(bias.contiguous()?);
        }
        if let Some(residual) = self.residual.take() {
            self.residual = Some(residual.dense_in(order)?);
        }
        let start =
            |x: &Option<Tensor>| x.as_ref().map_or(ptr::null(), |x| x.ptr::<f32>().cast_const());
        Ok(Finish {
            bias: start(&self.bias),
            residual: start(&self.residual),
            activation: self.activation,
        })
    }
}
