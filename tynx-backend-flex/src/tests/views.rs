use std::panic::{AssertUnwindSafe, catch_unwind};

use tynx_burn::{DType, Dims, Op, Spec};

use super::{Random, at, elements, expect, for_seeds, run, with};
use crate::memory::Block;
use crate::tensor::Tensor;

#[test]
fn each_view_shows_the_elements_that_it_names() {
    for_seeds(300, |random| {
        let shape = random.shape(1..=4, 6);
        let (x, axes) = (random.tensor(&shape), random.order(shape.len()));
        let (axis, size) = (axes[0], shape[axes[0]]);
        expect(&x.clone().permute(&axes), |index| {
            let own = |own| index[axes.iter().position(|&axis| axis == own).unwrap()];
            at(&x, &(0..axes.len()).map(own).collect::<Dims>())
        });
        expect(&x.clone().flip(&[axis]), |i| at(&x, &with(i, axis, size - 1 - i[axis])));
        let (start, step) = (random.within(0..=size - 1), random.within(1..=3));
        let part = x.clone().narrow(axis, start, (size - start).div_ceil(step), step);
        expect(&part, |i| at(&x, &with(i, axis, start + step * i[axis])));
        expect(&x.copy_in(&axes).unwrap(), |i| at(&x, i));
        let reversed: Dims = shape.iter().rev().copied().collect();
        for other in [&reversed[..], &[1, x.spec.count() / size, size]] {
            assert_eq!(elements(&x.clone().reshape(other).unwrap()), elements(&x));
        }
    });
}

#[test]
fn a_view_that_would_leave_its_storage_is_refused() {
    let attempts: [fn(Tensor) -> Tensor; 5] = [
        |x| x.narrow(1, 2, 2, 1),
        |x| x.expand(&[4, 3]),
        |x| x.permute(&[0, 0]),
        |x| x.permute(&[1]),
        |x| x.reshape(&[7]).unwrap(),
    ];
    for attempt in attempts {
        let x = Random(0).tensor(&[2, 3]);
        assert!(catch_unwind(AssertUnwindSafe(|| attempt(x))).is_err());
    }
}

#[test]
fn shared_and_borrowed_memory_is_never_written() {
    let spec = Spec::new(&[4], DType::F32);
    let (owned, lent) =
        (Tensor::empty(&spec).unwrap(), std::sync::Arc::new(Block::new(16).unwrap()));
    assert!(owned.is_exclusive(1));
    // SAFETY: the tensor holds the block.
    let borrowed = unsafe { Tensor::borrowed(&spec, lent.slice(), Box::new(lent.clone())) };
    for mut x in [owned.clone(), owned.clone().flip(&[0]), borrowed] {
        assert!(!x.is_exclusive(1));
        assert!(catch_unwind(AssertUnwindSafe(|| x.memory_mut::<u8>().fill(0))).is_err());
        let before = x.ptr::<f32>();
        assert_ne!(x.into_writable(&[0]).unwrap().ptr(), before);
    }
}

#[test]
fn appending_leaves_every_earlier_value_as_it_was() {
    for_seeds(12, |random| {
        let (shape, axis) = (random.shape(3..=3, 3), random.within(0..=1));
        let mut values = vec![(random.tensor(&shape).contiguous().unwrap(), Vec::new())];
        let mut in_place = 0;
        for _ in 0..80 {
            let back = if random.within(0..=9) == 0 { random.within(1..=values.len()) } else { 1 };
            let (x, more) =
                (values[values.len() - back].0.clone(), random.tensor(&with(&shape, axis, 1)));
            let longer = run(&Op::Concat { axis }, &[&x, &more]).remove(0);
            expect(&longer, |i| at(if i[axis] < x.shape()[axis] { &x } else { &more }, i));
            in_place += usize::from(longer.ptr::<f32>() == x.ptr());
            values.push((longer.clone(), elements(&longer)));
        }
        assert!(values[1..].iter().all(|(x, before)| elements(x) == *before));
        assert!(in_place > 10);
    });
}
