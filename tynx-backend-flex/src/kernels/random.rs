//! Uniform floats from the counter-based generator Threefry-2x32-20.

use tynx_burn::{Result, Spec};

use crate::simd::{Simd, vectorized};
use crate::tensor::Tensor;
use crate::threads::parallel_rows;

const KEY_PARITY: u32 = 0x1BD1_1BDA;
const ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];

pub fn random_uniform(state: Tensor, spec: &Spec) -> Result<Tensor> {
    let state = state.contiguous()?;
    let mut result = Tensor::empty(spec)?;
    parallel_rows(result.memory_mut(), 1, 8, |first, out| fill(state.memory(), first as u32, out));
    Ok(result)
}

vectorized!(fn fill(state: &[u32], first: u32, out: &mut [f32]) = fill_with);

// Plain loops, which the compiler vectorises for each instruction set.
#[inline(always)]
fn fill_with<V: Simd>(state: &[u32], first: u32, out: &mut [f32]) {
    let (keys, stream) = ([state[0], state[1], state[0] ^ state[1] ^ KEY_PARITY], state[2]);
    for (i, out) in out.iter_mut().enumerate() {
        let mut a = first.wrapping_add(i as u32).wrapping_add(keys[0]);
        let mut b = stream.wrapping_add(keys[1]);
        for group in 1..6 {
            for rotation in ROTATIONS[(group - 1) % 2] {
                a = a.wrapping_add(b);
                b = b.rotate_left(rotation) ^ a;
            }
            a = a.wrapping_add(keys[group % 3]);
            b = b.wrapping_add(keys[(group + 1) % 3]).wrapping_add(group as u32);
        }
        *out = (a >> 8) as i32 as f32 / (1 << 24) as f32;
    }
}
