//! Products with a weight in packed blocks. They read it as the file has it, and keep no copy.

mod activations;
mod few;
mod many;
mod weight;

use tynx_burn::{Buffers, DType, Result, Settings, Spec, Specs, bail, ensure};

use self::weight::{Weight, expect_weight};
use super::epilogue::Epilogue;
use super::matmul::matmul;
use crate::primitives::{Primitive, one};
use crate::tensor::Tensor;

/// Up to this many rows, passing over the packed weight for each beats unpacking it once.
const FEW_ROWS: usize = 4;
/// The floats of a weight that are unpacked at a time.
const SLAB: usize = 1 << 19;

/// Checks an operand `[…, k]`, and gives its `k` and the spec of a result `[…, n]`.
fn rows_of<'a>(inputs: &'a [&'a Spec]) -> Result<(usize, &'a [&'a Spec], impl Fn(usize) -> Specs)> {
    let [x, weight @ ..] = inputs else { bail!(Value, "expected operands, got none") };
    let fits = x.dtype == DType::F32 && x.rank() > 0 && x.count() > 0;
    ensure!(fits, Type, "expected some rows of float32, got {x}");
    let (&depth, lead) = x.shape.split_last().expect("it has an axis");
    Ok((depth, weight, move |last| [Spec::new(&[lead, &[last]].concat(), DType::F32)].into()))
}

fn as_matrix(x: &Tensor) -> Result<Tensor> {
    let depth = x.shape()[x.rank() - 1];
    x.clone().reshape(&[x.spec.count() / depth, depth])?.contiguous()
}

#[derive(Debug)]
pub struct Product {
    bits: usize,
    rounds: bool,
}

impl Primitive for Product {
    fn parse(settings: &dyn Settings) -> Result<Self> {
        Ok(Self { bits: settings.size("bits")?, rounds: settings.flag("rounds")? })
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let (depth, weight, result) = rows_of(inputs)?;
        Ok(result(expect_weight(weight, self.bits, depth)?))
    }

    fn flops(&self, inputs: &[&Spec], _: &Spec) -> f64 {
        2.0 * inputs[0].count() as f64 * inputs[1].shape[0] as f64
    }

    fn run(&self, inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>> {
        let (x, weight) = (as_matrix(&inputs[0])?, Weight::new(&inputs[1..], self.bits)?);
        let (rows, depth) = (x.shape()[0], x.shape()[1]);
        let mut result = Tensor::empty(&Spec::new(&[rows, weight.rows], DType::F32))?;
        let rounds = self.rounds && weight.takes_bytes();
        if rows <= FEW_ROWS {
            few::multiply(x.memory(), depth, &weight, rounds, result.memory_mut())?;
        } else if rounds && weight.fits_bytes() {
            many::multiply(x.memory(), depth, &weight, result.memory_mut())?;
        } else {
            for slab in weight.slabs(SLAB) {
                let spec = Spec::new(&[rows, slab.len()], DType::F32);
                let floats = weight.unpacked(slab.clone(), depth)?.permute(&[1, 0]);
                result.assign(
                    &[0, slab.start],
                    None,
                    &matmul(&x, &floats, Epilogue::default(), &spec)?,
                );
            }
        }
        result.reshape(&outputs[0].shape).map(one)
    }
}

#[derive(Debug)]
pub struct InputGradient {
    bits: usize,
    depth: usize,
}

impl Primitive for InputGradient {
    fn parse(settings: &dyn Settings) -> Result<Self> {
        Ok(Self { bits: settings.size("bits")?, depth: settings.size("depth")? })
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let (columns, weight, result) = rows_of(inputs)?;
        let rows = expect_weight(weight, self.bits, self.depth)?;
        ensure!(rows == columns, Value, "expected a gradient of {rows} columns, got {columns}");
        Ok(result(self.depth))
    }

    fn flops(&self, inputs: &[&Spec], _: &Spec) -> f64 {
        2.0 * inputs[0].count() as f64 * self.depth as f64
    }

    fn run(&self, inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>> {
        let (g, weight) = (as_matrix(&inputs[0])?, Weight::new(&inputs[1..], self.bits)?);
        let (spec, mut total) = (Spec::new(&[g.shape()[0], self.depth], DType::F32), None);
        for slab in weight.slabs(SLAB) {
            let part = g.clone().narrow(1, slab.start, slab.len(), 1);
            let epilogue = Epilogue { residual: total, ..Epilogue::default() };
            total = Some(matmul(&part, &weight.unpacked(slab, self.depth)?, epilogue, &spec)?);
        }
        total.expect("a weight has rows").reshape(&outputs[0].shape).map(one)
    }
}
