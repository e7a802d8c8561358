//! The trait through which a wheel brings its buffers, kernels and fusions.

use smallvec::SmallVec;

use crate::{DType, Graph, Op, Own, Result, Settings, Spec, Specs, Step, bail, ensure};

/// The operands or the results of one kernel.
pub type Buffers<T> = SmallVec<[T; 4]>;

/// A cheaply cloned handle on an immutable array.
pub trait Array: Clone + Send + Sync + 'static {
    fn spec(&self) -> &Spec;
}

/// One device. Every call is made inside [`crate::guard`], with operands that [`Op::infer`] passed.
pub trait Engine: Send + Sync + Sized + 'static {
    type Buffer: Array;
    /// The kernels that [`Engine::plan`] puts in the place of nodes; `Infallible` if it has none.
    type Fused: Send + Sync + 'static;

    fn supports(&self, dtype: DType) -> bool;

    /// The size of the largest buffer. A larger result is a `MemoryError` before any kernel runs.
    fn max_buffer_bytes(&self) -> usize;

    /// Copies in `spec.bytes()` bytes of C-ordered elements. A bool is one byte, true if not zero.
    fn upload(&self, spec: &Spec, bytes: &[u8]) -> Result<Self::Buffer>;

    /// Copies a buffer out, laid out as for [`Engine::upload`].
    fn download(&self, buffer: &Self::Buffer, bytes: &mut [u8]) -> Result<()>;

    /// The buffer's own bytes, if they are in host memory and laid out as for [`Engine::upload`].
    /// They must stay where they are, unchanged, for as long as any clone of the buffer lives.
    fn host_bytes(_buffer: &Self::Buffer) -> Option<&[u8]> {
        None
    }

    /// A buffer over `bytes`, which it never writes, if that spares a copy.
    ///
    /// # Safety
    /// `bytes` must stay readable for as long as `owner` lives.
    unsafe fn borrow(
        &self,
        _spec: &Spec,
        _bytes: &[u8],
        _owner: Box<dyn Send + Sync>,
    ) -> Option<Self::Buffer> {
        None
    }

    /// The buffer, or a copy, that has [`Engine::own_bytes`] if this engine's buffers can. Its own
    /// memory may be warm, where a new array's would first be faulted in.
    fn unshared(buffer: Self::Buffer) -> Result<Self::Buffer> {
        Ok(buffer)
    }

    /// [`Engine::host_bytes`] of a buffer whose memory nothing else shares, to be given away.
    fn own_bytes(_buffer: &mut Self::Buffer) -> Option<&mut [u8]> {
        None
    }

    /// Whether [`Engine::run`] takes this optional primitive.
    fn accepts(&self, _op: &Op, _inputs: &[&Spec]) -> bool {
        false
    }

    /// Reads an optional primitive that [`Op`] lacks, if this engine has a kernel for it.
    fn own_op(_name: &str, _settings: &dyn Settings) -> Result<Option<Own>> {
        Ok(None)
    }

    /// Runs one primitive. In a graph, an operand at its last use is moved in, not cloned.
    fn run(
        &self,
        op: &Op,
        inputs: Buffers<Self::Buffer>,
        outputs: &[Spec],
    ) -> Result<Buffers<Self::Buffer>>;

    /// Turns a valid graph into steps, in the order in which they run. The steps must be right at
    /// every binding of its sizes, so compare [`Graph::extents`].
    fn plan(&self, graph: &mut Graph<Self::Buffer>) -> Result<Vec<Step<Self::Fused>>> {
        Ok(graph.nodes.iter().enumerate().map(|(index, node)| Step::of(index, node)).collect())
    }

    /// Runs a kernel of [`Engine::plan`].
    ///
    /// `varying` is the operation of the step's first node, if its settings hold a bound size.
    /// `donated` is empty except in a graph's last step, where it may say for each operand whether
    /// the caller gave it up. The caller's own handle on such an operand is still alive.
    fn run_fused(
        &self,
        _kernel: &Self::Fused,
        _varying: Option<&Op>,
        _inputs: Buffers<Self::Buffer>,
        _outputs: &[Spec],
        _donated: &[bool],
    ) -> Result<Buffers<Self::Buffer>> {
        bail!(NotImplemented, "this backend has no fused kernels")
    }

    /// Hears that a graph expects this very buffer in every run, so that it is worth prepacking.
    fn mark_stable(&self, _buffer: &Self::Buffer) {}

    /// Waits for queued work, and returns any error that it met.
    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    /// Facts for `tynx info`.
    fn describe(&self) -> Vec<(String, String)> {
        Vec::new()
    }

    /// Whether a call this small returns so soon that releasing the GIL would cost more.
    /// `work` counts arithmetic operations or bytes moved.
    fn is_brief(&self, _work: f64) -> bool {
        false
    }
}

/// Checks that `engine` can hold a value of `spec`.
#[inline]
pub(crate) fn check_spec<E: Engine>(engine: &E, spec: &Spec) -> Result<()> {
    ensure!(engine.supports(spec.dtype), Type, "this device does not support {}", spec.dtype);
    spec.check(engine.max_buffer_bytes())
}

/// Checks that `engine` can run `op` on `inputs`, and returns the specs of the results.
#[inline]
pub fn check_op<E: Engine>(engine: &E, op: &Op, inputs: &[&Spec]) -> Result<Specs> {
    let outputs = op.infer(inputs)?;
    outputs.iter().try_for_each(|spec| check_spec(engine, spec))?;
    ensure!(
        op.is_required() || matches!(op, Op::Own(_)) || engine.accepts(op, inputs),
        NotImplemented,
        "this backend does not accept it for {}",
        inputs[0]
    );
    Ok(outputs)
}
