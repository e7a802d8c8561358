//! NumPy arrays, through the buffer protocol.

use std::ffi::{CStr, c_int};
use std::slice;

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;

use crate::{DType, Error, ErrorKind, Result, Spec, bail};

/// The memory of a C-contiguous array, which is exported for as long as this lives.
struct Export(ffi::Py_buffer);

impl Export {
    /// Exporters may point into the view itself, so it is lent out and never moved.
    fn with<T>(
        array: &Bound<'_, PyAny>,
        flags: c_int,
        read: impl FnOnce(&Self) -> PyResult<T>,
    ) -> PyResult<T> {
        let mut export = Self(ffi::Py_buffer::new());
        export.fill(array, flags)?;
        read(&export)
    }

    /// `with` for several arrays at once.
    fn with_all<T>(
        arrays: &[Bound<'_, PyAny>],
        flags: c_int,
        read: impl FnOnce(&[Self]) -> PyResult<T>,
    ) -> PyResult<T> {
        let mut exports: Vec<_> = arrays.iter().map(|_| Self(ffi::Py_buffer::new())).collect();
        exports.iter_mut().zip(arrays).try_for_each(|(export, array)| export.fill(array, flags))?;
        read(&exports)
    }

    fn fill(&mut self, array: &Bound<'_, PyAny>, flags: c_int) -> PyResult<()> {
        let flags = flags | ffi::PyBUF_C_CONTIGUOUS;
        // SAFETY: `array` is a live object, the thread is attached, and the view is writable.
        match unsafe { ffi::PyObject_GetBuffer(array.as_ptr(), &mut self.0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(array.py())),
        }
    }

    /// # Safety
    /// The export must be writable, and nothing else may refer to its bytes meanwhile.
    unsafe fn bytes_mut<'a>(&self) -> &'a mut [u8] {
        match self.0.len as usize {
            0 => &mut [],
            // SAFETY: the export has `len` contiguous bytes, and the caller vouches for the rest.
            len => unsafe { slice::from_raw_parts_mut(self.0.buf.cast::<u8>(), len) },
        }
    }

    fn bytes(&self) -> &[u8] {
        match self.0.len as usize {
            0 => &[],
            // SAFETY: the export keeps `len` contiguous bytes alive.
            len => unsafe { slice::from_raw_parts(self.0.buf.cast::<u8>(), len) },
        }
    }

    /// Needs an export made with `PyBUF_FORMAT`.
    fn spec(&self) -> Result<Spec> {
        let view = &self.0;
        let format = match view.format.is_null() {
            true => c"B",
            // SAFETY: a format is a C string that lives as long as the export.
            false => unsafe { CStr::from_ptr(view.format) },
        };
        let native = if cfg!(target_endian = "little") { b'<' } else { b'>' };
        let code = match *format.to_bytes() {
            [code] | [b'@' | b'=', code] => code,
            [order, code] if order == native => code,
            _ => 0,
        };
        let dtype = match (code, view.itemsize) {
            (b'f', 4) => DType::F32,
            (b'd', 8) => DType::F64,
            (b'e', 2) => DType::F16,
            (b'?', 1) => DType::Bool,
            (b'b', 1) => DType::I8,
            (b'h', 2) => DType::I16,
            (b'i' | b'l', 4) => DType::I32,
            (b'l' | b'q', 8) => DType::I64,
            (b'B', 1) => DType::U8,
            (b'H', 2) => DType::U16,
            (b'I' | b'L', 4) => DType::U32,
            (b'L' | b'Q', 8) => DType::U64,
            _ => bail!(
                Type,
                "expected native-endian bools, ints or floats, got the format {format:?}"
            ),
        };
        // SAFETY: a contiguous export has `ndim` sizes.
        let size = |axis| unsafe { *view.shape.add(axis) } as usize;
        Ok(Spec { shape: (0..view.ndim as usize).map(size).collect(), dtype })
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        // SAFETY: the thread is attached in `with`, and releasing an unfilled view does nothing.
        unsafe { ffi::PyBuffer_Release(&mut self.0) }
    }
}

/// Lends the spec and the bytes of `array` to `copy`.
pub fn read<T>(
    array: &Bound<'_, PyAny>,
    copy: impl FnOnce(&Spec, &[u8]) -> Result<T>,
) -> PyResult<T> {
    Export::with(array, ffi::PyBUF_FORMAT, |export| {
        let copied = export.spec().and_then(|spec| copy(&spec, export.bytes()));
        Ok(copied.map_err(|error| error.within("from_numpy", ""))?)
    })
}

/// `read` for several arrays at once.
pub fn read_all<T>(
    arrays: &[Bound<'_, PyAny>],
    copy: impl FnOnce(Vec<(Spec, &[u8])>) -> Result<T>,
) -> PyResult<T> {
    Export::with_all(arrays, ffi::PyBUF_FORMAT, |exports| {
        let arrays = exports.iter().map(|export| Ok((export.spec()?, export.bytes())));
        let copied = arrays.collect::<Result<_>>().and_then(copy);
        Ok(copied.map_err(|error| error.within("from_numpy", ""))?)
    })
}

/// Lends the bytes of `array` to `copy`, if it is a plain, C-ordered NumPy array of `spec`.
pub fn read_if<T>(
    array: &Bound<'_, PyAny>,
    spec: &Spec,
    copy: impl FnOnce(&[u8]) -> Result<T>,
) -> PyResult<Option<T>> {
    if !array.get_type().is(&numpy(array.py())?.array) {
        return Ok(None);
    }
    let copied = Export::with(array, ffi::PyBUF_FORMAT, |export| {
        Ok(export.spec().is_ok_and(|own| own == *spec).then(|| copy(export.bytes())))
    });
    // An array that NumPy will not export has another order, or a dtype that no graph takes.
    Ok(copied.ok().flatten().transpose()?)
}

/// `numpy.ndarray`, and NumPy's dtype for each of ours that it has.
struct NumPy {
    array: Py<PyAny>,
    dtypes: Vec<Option<Py<PyAny>>>,
}

#[inline]
fn numpy(py: Python<'_>) -> PyResult<&NumPy> {
    static NUMPY: PyOnceLock<NumPy> = PyOnceLock::new();
    NUMPY.get_or_try_init(py, || {
        let module = py.import("numpy")?;
        let dtype = |&dtype: &DType| match dtype {
            DType::BF16 => Ok(None),
            _ => Ok(Some(module.call_method1("dtype", (dtype.name(),))?.unbind())),
        };
        let dtypes = DType::ALL.iter().map(dtype).collect::<PyResult<_>>()?;
        PyResult::Ok(NumPy { array: module.getattr("ndarray")?.unbind(), dtypes })
    })
}

/// An array of `spec` over the memory that `owner` exports, or else over new memory.
pub(super) fn array<'py>(
    py: Python<'py>,
    spec: &Spec,
    owner: Option<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let numpy = numpy(py)?;
    let dtype = numpy.dtypes[spec.dtype as usize].as_ref();
    let dtype = dtype.ok_or_else(|| {
        Error::new(ErrorKind::Type, "to_numpy: NumPy has no bfloat16; cast first")
    })?;
    numpy.array.bind(py).call1((PyTuple::new(py, &spec.shape)?, dtype, owner))
}

/// Fills `view` with `bytes`, read-only, for the buffer protocol of `owner`.
///
/// # Safety
/// `view` must be writable, and `bytes` must stay valid and unchanged while `owner` lives.
pub unsafe fn lend(
    owner: &Bound<'_, PyAny>,
    bytes: Option<&[u8]>,
    view: *mut ffi::Py_buffer,
    flags: c_int,
) -> PyResult<()> {
    let bytes =
        bytes.ok_or_else(|| PyBufferError::new_err("this buffer is not contiguous host memory"))?;
    let (start, len) = (bytes.as_ptr().cast_mut().cast(), bytes.len() as isize);
    // SAFETY: the view takes a reference to `owner`, and a request to write is refused.
    match unsafe { ffi::PyBuffer_FillInfo(view, owner.as_ptr(), start, len, 1, flags) } {
        0 => Ok(()),
        _ => Err(PyErr::fetch(owner.py())),
    }
}

/// Memory that a backend has given away, under an array.
#[pyclass(frozen, module = "tynx.backend")]
struct Memory {
    start: usize,
    len: usize,
    _owner: Box<dyn Send + Sync>,
}

#[pymethods]
impl Memory {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let (start, len) =
            (std::ptr::with_exposed_provenance_mut(this.get().start), this.get().len);
        // SAFETY: Python passes a view to fill, which takes a reference to this object.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len as isize, 0, flags) }
        {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

/// A writable array of `spec` over `bytes`.
///
/// # Safety
/// `bytes` must stay valid for as long as `owner` lives, and nothing else may touch them.
pub(super) unsafe fn adopt<'py>(
    py: Python<'py>,
    spec: &Spec,
    bytes: *mut [u8],
    owner: Box<dyn Send + Sync>,
) -> PyResult<Bound<'py, PyAny>> {
    let memory = Memory { start: bytes.expose_provenance(), len: bytes.len(), _owner: owner };
    array(py, spec, Some(Bound::new(py, memory)?.into_any()))
}

/// Makes an array of `spec`, whose bytes `fill` writes.
pub fn create<'py>(
    py: Python<'py>,
    spec: &Spec,
    fill: impl FnOnce(&mut [u8]) -> Result<()>,
) -> PyResult<Bound<'py, PyAny>> {
    let array = array(py, spec, None)?;
    Export::with(&array, ffi::PyBUF_WRITABLE, |export| {
        // SAFETY: the array is new, so nothing else refers to it, and `fill` cannot keep its bytes.
        let bytes = unsafe { export.bytes_mut() };
        Ok(fill(bytes).map_err(|error| error.within("to_numpy", ""))?)
    })?;
    Ok(array)
}

/// `create` for several arrays at once.
pub fn create_all<'py>(
    py: Python<'py>,
    specs: &[Spec],
    fill: impl FnOnce(Vec<&mut [u8]>) -> Result<()>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let arrays = specs.iter().map(|spec| array(py, spec, None)).collect::<PyResult<Vec<_>>>()?;
    Export::with_all(&arrays, ffi::PyBUF_WRITABLE, |exports| {
        // SAFETY: each array is new, so nothing else refers to it, and `fill` cannot keep its bytes.
        let bytes = exports.iter().map(|export| unsafe { export.bytes_mut() });
        Ok(fill(bytes.collect()).map_err(|error| error.within("to_numpy", ""))?)
    })?;
    Ok(arrays)
}
