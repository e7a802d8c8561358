//! `causal_attention` and its backward. Keys and values are read where they lie, as in a cache.

use std::ops::Range;

use tynx_burn::{Buffers, DType, Result, Settings, Spec, Specs, bail, ensure};

use super::{Rows, expect_floats, few_queries, query_tiles};
use crate::primitives::{Primitive, expect, one};
use crate::tensor::Tensor;

/// Up to this many queries of a group are too few to fill the lanes.
const FEW_QUERIES: usize = 16;

/// With `BACKWARD`, a gradient comes first.
#[derive(Debug)]
pub struct Causal<const BACKWARD: bool> {
    scale: f32,
    window: usize,
}

/// The operands of one call. A group's queries are counted by position, and then by head.
pub(super) struct Attention {
    pub q: Rows<3>,
    pub k: Rows<3>,
    pub v: Rows<3>,
    starts: Tensor,
    pub scale: f32,
    pub window: usize,
    pub batch: usize,
    pub groups: usize,
    /// The heads of one group.
    pub sharing: usize,
    pub positions: usize,
    pub keys: usize,
    pub depth: usize,
    pub width: usize,
}

impl Attention {
    /// Of one group.
    #[inline(always)]
    pub fn queries(&self) -> usize {
        self.positions * self.sharing
    }

    /// The batch entry, head and position of a query of a group among all the batch's.
    #[inline(always)]
    pub fn place(&self, group: usize, query: usize) -> [usize; 3] {
        let head = group % self.groups * self.sharing + query % self.sharing;
        [group / self.groups, head, query / self.sharing]
    }

    /// The row of a result that is laid out by position and then by head, as a model reads it.
    #[inline(always)]
    pub fn result_row(&self, group: usize, query: usize) -> usize {
        let [entry, head, position] = self.place(group, query);
        (entry * self.positions + position) * self.groups * self.sharing + head
    }

    #[inline(always)]
    pub fn key(&self, group: usize, key: usize) -> [usize; 3] {
        [group / self.groups, group % self.groups, key]
    }

    /// The keys that a query sees. There is at least one, and neither end goes back.
    #[inline(always)]
    pub fn seen(&self, group: usize, query: usize) -> Range<usize> {
        let start = self.starts.memory::<i64>()[group / self.groups];
        let own = start.saturating_add((query / self.sharing) as i64);
        let end = own.clamp(0, self.keys as i64 - 1) as usize + 1;
        end.saturating_sub(if self.window == 0 { end } else { self.window })..end
    }
}

impl<const BACKWARD: bool> Primitive for Causal<BACKWARD> {
    fn parse(settings: &dyn Settings) -> Result<Self> {
        Ok(Self { scale: settings.float("scale")? as f32, window: settings.size("window")? })
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let Some(&[q, k, v, starts]) = inputs.get(usize::from(BACKWARD)..) else {
            bail!(Value, "expected q, k, v and starts, got {} operands", inputs.len())
        };
        expect_floats(&[q, k, v], Some(4))?;
        expect("keys", k, &[q.shape[0], k.shape[1], k.shape[2], q.shape[3]], DType::F32)?;
        expect("values", v, &[&k.shape[..3], &v.shape[3..]].concat(), DType::F32)?;
        expect("starts", starts, &q.shape[..1], DType::I64)?;
        // Positions are compared as floats.
        let fits = q.shape[1].is_multiple_of(k.shape[1]) && k.shape[2] < 1 << 24;
        ensure!(fits, Value, "the keys {k} do not suit the queries {q}");
        let result = Spec::new(&[&q.shape[..3], &v.shape[3..]].concat(), DType::F32);
        if !BACKWARD {
            return Ok([result].into());
        }
        expect("a gradient", inputs[0], &result.shape, DType::F32)?;
        Ok([q, k, v].into_iter().cloned().collect())
    }

    fn flops(&self, inputs: &[&Spec], _: &Spec) -> f64 {
        let (q, k) = (inputs[inputs.len() - 4], inputs[inputs.len() - 3]);
        q.count() as f64 * k.shape[2] as f64 * if BACKWARD { 10.0 } else { 4.0 }
    }

    fn run(&self, inputs: Buffers<Tensor>, outputs: &[Spec]) -> Result<Buffers<Tensor>> {
        let [q, k, v, starts] = [4, 3, 2, 1].map(|back| &inputs[inputs.len() - back]);
        let call = Attention {
            q: Rows::new(q)?,
            k: Rows::new(k)?,
            v: Rows::new(v)?,
            starts: starts.clone().contiguous()?,
            scale: self.scale,
            window: self.window,
            batch: q.shape()[0],
            groups: k.shape()[1],
            sharing: q.shape()[1] / k.shape()[1],
            positions: q.shape()[2],
            keys: k.shape()[2],
            depth: q.shape()[3],
            width: v.shape()[3],
        };
        let mut result = Tensor::empty_in(&outputs[0], [0, 2, 1, 3].into_iter())?;
        if BACKWARD {
            let [mut keys, mut values] = [Tensor::empty(&outputs[1])?, Tensor::empty(&outputs[2])?];
            let gradients = [result.memory_mut(), keys.memory_mut(), values.memory_mut()];
            query_tiles::backward(&call, &Rows::new(&inputs[0])?, gradients)?;
            return Ok([result, keys, values].into_iter().collect());
        }
        match call.queries() {
            ..=FEW_QUERIES => few_queries::forward(&call, result.memory_mut())?,
            _ => query_tiles::forward(&call, result.memory_mut()),
        }
        Ok(one(result))
    }
}
