//! The accounts of GPU memory: one buffer per array, recycled by size class.
//!
//! Whole buffers, not slices of pages, because wgpu tracks usage per buffer: two slices of one page
//! could not be bound as a kernel's read-only input and its output.

use std::collections::BTreeMap;

/// Idle bytes that are kept even if that is more than was ever in use at once.
const SLACK: u64 = 256 << 20;

/// Rounds up to one of eight sizes per doubling.
pub fn size_class(bytes: u64) -> u64 {
    bytes.max(1).next_multiple_of((bytes.next_power_of_two() / 16).max(256))
}

/// The right to a buffer. Only the pool makes one, and takes it back once.
pub struct Lease {
    size: u64,
    id: u64,
}

impl Lease {
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Never given to another buffer, so it can key a cache of bind groups.
    pub fn id(&self) -> u64 {
        self.id
    }
}

pub struct Pool<Buffer> {
    /// By size and id.
    idle: BTreeMap<(u64, u64), Buffer>,
    last_id: u64,
    limit: u64,
    peak: u64,
    in_use: u64,
    reserved: u64,
}

impl<Buffer> Pool<Buffer> {
    pub fn new(limit: u64) -> Self {
        Self { idle: BTreeMap::new(), last_id: 0, limit, peak: 0, in_use: 0, reserved: 0 }
    }

    pub fn in_use(&self) -> u64 {
        self.in_use
    }

    /// The bytes taken from the driver, idle ones too.
    pub fn reserved(&self) -> u64 {
        self.reserved
    }

    pub fn has_room(&self, size: u64) -> bool {
        self.reserved + size <= self.limit
    }

    /// Whether far more lies idle than was ever needed at once, as when sizes keep changing.
    pub fn is_hoarding(&self) -> bool {
        self.reserved - self.in_use > 2 * self.peak + SLACK
    }

    fn lease(&mut self, size: u64, id: u64) -> Lease {
        self.in_use += size;
        self.peak = self.peak.max(self.in_use);
        Lease { size, id }
    }

    /// An idle buffer of just this size, with one of the `preferred` ids if there is one.
    pub fn reuse(&mut self, size: u64, preferred: &[u64]) -> Option<(Lease, Buffer)> {
        let wanted = preferred.iter().map(|&id| (size, id)).find(|key| self.idle.contains_key(key));
        let key = wanted.or_else(|| Some(*self.idle.range((size, 0)..(size + 1, 0)).next()?.0))?;
        let buffer = self.idle.remove(&key)?;
        Some((self.lease(size, key.1), buffer))
    }

    /// Accounts for a buffer that is new from the driver.
    pub fn admit(&mut self, size: u64) -> Lease {
        self.reserved += size;
        self.last_id += 1;
        self.lease(size, self.last_id)
    }

    pub fn give_back(&mut self, lease: Lease, buffer: Buffer) {
        self.in_use -= lease.size;
        self.idle.insert((lease.size, lease.id), buffer);
    }

    /// Forgets the idle buffers, for the caller to destroy.
    pub fn evict(&mut self) -> Vec<Buffer> {
        self.reserved = self.in_use;
        std::mem::take(&mut self.idle).into_values().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_holds_its_bytes_and_wastes_at_most_an_eighth() {
        for bytes in
            (0..5000).chain((12..40).flat_map(|bit| [(1 << bit) - 1, 1 << bit, (1 << bit) + 1]))
        {
            let size = size_class(bytes);
            assert!(size >= bytes.max(1) && size.is_multiple_of(256), "{bytes}");
            assert!(size - bytes <= (bytes / 8).max(256), "{bytes}");
            assert_eq!(size_class(size), size);
        }
    }

    #[test]
    fn a_preferred_buffer_comes_first_and_another_size_never() {
        let mut pool = Pool::new(u64::MAX);
        let leases = [256, 256, 512].map(|size| pool.admit(size));
        let ids = leases.each_ref().map(Lease::id);
        leases.into_iter().zip("abc".chars()).for_each(|(lease, name)| pool.give_back(lease, name));
        let mut take = |preferred| pool.reuse(256, preferred).map(|(_, name)| name);
        assert_eq!([take(&ids[1..]), take(&ids[1..]), take(&ids)], [Some('b'), Some('a'), None]);
    }

    #[test]
    fn idle_buffers_count_against_the_limit_until_they_are_evicted() {
        let mut pool = Pool::new(1024);
        let (_held, freed) = (pool.admit(256), pool.admit(512));
        pool.give_back(freed, "freed");
        assert!(pool.has_room(256) && !pool.has_room(512));
        assert_eq!(pool.evict(), ["freed"]);
        assert!(pool.has_room(768) && !pool.has_room(1024));
    }

    #[test]
    fn sizes_that_never_recur_end_in_hoarding() {
        let mut pool = Pool::new(u64::MAX);
        let hoards = [0, 1, 2, 3].map(|extra| {
            let lease = pool.admit(SLACK + 256 * extra);
            pool.give_back(lease, ());
            pool.is_hoarding()
        });
        assert_eq!(hoards, [false, false, false, true]);
    }

    #[test]
    fn no_buffer_is_lent_twice_and_the_accounts_add_up() {
        let (mut pool, mut held) = (Pool::new(u64::MAX), Vec::<(Lease, usize)>::new());
        let (mut seed, mut sizes) = (1_u64, BTreeMap::new());
        for turn in 0..5000 {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            let (choice, size) = (seed >> 58, 256 << (seed >> 40 & 3));
            if choice == 0 {
                pool.evict().iter().for_each(|buffer| assert!(sizes.remove(buffer).is_some()));
            } else if choice < 32 && !held.is_empty() {
                let (lease, buffer) = held.swap_remove((seed >> 20) as usize % held.len());
                pool.give_back(lease, buffer);
            } else {
                let (lease, buffer) =
                    pool.reuse(size, &[]).unwrap_or_else(|| (pool.admit(size), turn));
                assert_eq!(*sizes.entry(buffer).or_insert(size), lease.size());
                assert!(held.iter().all(|other| other.0.id() != lease.id() && other.1 != buffer));
                held.push((lease, buffer));
            }
            assert_eq!(pool.in_use(), held.iter().map(|(lease, _)| lease.size()).sum::<u64>());
            assert_eq!(pool.reserved(), sizes.values().sum::<u64>());
        }
    }
}
