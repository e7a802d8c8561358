use std::cell::Cell;

use tynx_burn::{DType, Engine, Op, Spec};

use super::{Random, elements, for_seeds, run};
use crate::engine::Cpu;
use crate::memory::Block;
use crate::tensor::Tensor;

fn weight(random: &mut Random, shape: &[usize]) -> (Tensor, Vec<f64>) {
    let x = random.tensor(shape).contiguous().unwrap();
    let weight = Cpu::new().upload(&Spec::new(shape, DType::F32), x.memory()).unwrap();
    weight.cache().mark_stable();
    (weight, elements(&x))
}

#[test]
fn a_packing_is_kept_for_its_view_and_form_until_the_storage_is_written() {
    let (x, packs) = (Tensor::temporary(&[4, 4], &[0, 1]).unwrap(), Cell::new(0));
    let is_kept = |x: &Tensor, form| {
        let pack = || Block::new(packs.replace(packs.get() + 1));
        x.packed(&[form], pack).unwrap().is_some()
    };
    assert_eq!([0; 4].map(|form| is_kept(&x, form)), [false, false, true, true]);
    assert!(!is_kept(&x, 1) && !is_kept(&x.clone().permute(&[1, 0]), 0));
    assert_eq!(packs.get(), 1);
    let x = x.into_writable(&[0, 1]).unwrap();
    assert!(!is_kept(&x, 0));
    x.cache().mark_stable();
    assert!(is_kept(&x, 2));
}

#[test]
fn packings_do_not_pile_up() {
    let x = Tensor::temporary(&[4], &[0]).unwrap();
    x.cache().mark_stable();
    let pack = |form| x.packed(&[form], || Block::new(400 << 10)).unwrap().unwrap();
    let all: Vec<_> = (0..9).map(|form| std::sync::Arc::downgrade(&pack(form))).collect();
    assert_eq!(all.iter().filter(|block| block.strong_count() > 0).count(), 2);
}

#[test]
fn a_weight_that_is_only_multiplied_is_held_once_and_comes_back_whole() {
    for_seeds(6, |random| {
        let shape = [random.within(130..=150), random.within(130..=200)];
        let (w, before) = weight(random, &shape);
        let (x, g) = (random.tensor(&[9, shape[0]]), random.tensor(&[9, shape[1]]));
        let first = elements(&run(&Op::Matmul, &[&x, &w])[0]);
        assert!(w.is_released());
        run(&Op::Matmul, &[&g, &w.clone().permute(&[1, 0])]);
        assert!(w.is_released());
        std::thread::scope(|scope| {
            (0..3).for_each(|_| _ = scope.spawn(|| assert_eq!(elements(&w), before)));
        });
        assert!(!w.is_released());
        assert_eq!(elements(&run(&Op::Matmul, &[&x, &w])[0]), first);
    });
}

#[test]
fn memory_whose_address_is_known_is_not_released() {
    for_seeds(1, |random| {
        let ((w, before), x) = (weight(random, &[140, 140]), random.tensor(&[9, 140]));
        let memory = w.memory::<f32>();
        run(&Op::Matmul, &[&x, &w]);
        assert!(!w.is_released() && memory.iter().map(|&x| f64::from(x)).eq(before));
    });
}
