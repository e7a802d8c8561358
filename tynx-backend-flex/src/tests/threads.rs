use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use tynx_burn::guard;

use super::for_seeds;
use crate::threads::{count, parallel, parallel_rows, set_own_count};

#[test]
fn every_task_of_every_caller_runs_once() {
    let caller = || {
        for_seeds(40, |random| {
            let runs: Vec<_> =
                (0..3 * random.within(0..=70)).map(|_| AtomicUsize::new(0)).collect();
            parallel(runs.len() / 3, |outer| {
                parallel(3, |inner| _ = runs[3 * outer + inner].fetch_add(1, Relaxed));
            });
            assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
        })
    };
    // More callers than the pool has slots.
    thread::scope(|scope| (0..20).for_each(|_| _ = scope.spawn(caller)));
}

#[test]
fn rows_are_dealt_out_whole() {
    for_seeds(30, |random| {
        let (rows, width) = (random.within(0..=300), random.within(1..=9));
        let mut out = vec![0; rows * width];
        parallel_rows(&mut out, width, 1000, |first, own| {
            own.iter_mut().zip(first * width..).for_each(|(out, place)| *out += place);
        });
        assert!(out.into_iter().eq(0..rows * width));
    });
}

#[test]
fn a_panic_in_a_task_reaches_its_caller_and_spoils_nothing() {
    for_seeds(20, |random| {
        let (failing, threads) = (random.within(0..=15), count());
        let outcome = guard(|| {
            parallel(16, |task| assert!(task != failing, "planted"));
            Ok(())
        });
        assert!(outcome.unwrap_err().message.contains("planted"));
        assert_eq!(count(), threads);
    });
}

#[test]
fn a_call_uses_no_more_threads_than_its_own_count_or_the_cores() {
    let used = |own| {
        let (before, seen) = (set_own_count(own), Mutex::new(HashSet::new()));
        parallel(64, |_| {
            thread::sleep(Duration::from_micros(200));
            seen.lock().unwrap().insert(thread::current().id());
        });
        set_own_count(before);
        seen.into_inner().unwrap().len()
    };
    for_seeds(1, |_| {
        assert_eq!(used(1), 1);
        assert!(used(2) <= 2 && used(1000) <= thread::available_parallelism().unwrap().get());
    });
}
