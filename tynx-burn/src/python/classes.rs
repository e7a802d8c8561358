/// Declares the Python classes `Backend`, `Buffer` and `Executable` for an [`Engine`](crate::Engine).
///
/// `Backend::new(engine)` makes the object that a `tynx_backend` hook returns, and
/// `add_classes(module)` registers the classes. Items in a trailing block become further methods of
/// `Backend`, where `self.engine` is the engine. The calling crate must depend on `pyo3`.
///
/// ```ignore
/// tynx_burn::python_classes!("my_backend._native", BurnEngine<Cuda>);
/// ```
#[macro_export]
macro_rules! python_classes {
    ($module:tt, $engine:ty $(, { $($methods:tt)* })?) => {
        /// One device.
        #[::pyo3::pyclass(frozen, module = $module)]
        pub struct Backend {
            engine: ::std::sync::Arc<$engine>,
        }

        /// An immutable array.
        #[::pyo3::pyclass(frozen, module = $module)]
        pub struct Buffer {
            buffer: <$engine as $crate::Engine>::Buffer,
            engine: ::std::sync::Arc<$engine>,
        }

        /// A compiled graph.
        #[::pyo3::pyclass(frozen, module = $module)]
        pub struct Executable {
            compiled: $crate::python::Compiled<$engine>,
            engine: ::std::sync::Arc<$engine>,
        }

        /// A compiled graph whose last inputs are fixed, run from arrays to arrays.
        #[::pyo3::pyclass(frozen, module = $module)]
        pub struct BoundExecutable {
            executable: ::pyo3::Py<Executable>,
            rest: Vec<<$engine as $crate::Engine>::Buffer>,
        }

        impl Backend {
            pub fn new(engine: $engine) -> Self {
                Self { engine: ::std::sync::Arc::new(engine) }
            }
        }

        pub fn add_classes(module: &::pyo3::Bound<'_, ::pyo3::types::PyModule>) -> ::pyo3::PyResult<()> {
            use ::pyo3::types::PyModuleMethods;
            module.add_class::<Backend>()?;
            module.add_class::<Buffer>()?;
            module.add_class::<BoundExecutable>()?;
            module.add_class::<Executable>()
        }

        const _: () = {
            use ::pyo3::prelude::*;
            use ::pyo3::types::{PyDict, PyFrozenSet, PyList};
            use ::std::sync::Arc;
            use $crate::python;

            type Object<'py> = Bound<'py, PyAny>;
            type Inner = <$engine as $crate::Engine>::Buffer;

            impl python::Handle for Buffer {
                type Engine = $engine;

                #[inline]
                fn wrap<'py>(py: Python<'py>, engine: &Arc<$engine>, buffer: Inner) -> PyResult<Object<'py>> {
                    Ok(Bound::new(py, Self { buffer, engine: engine.clone() })?.into_any())
                }

                #[inline]
                fn peek<'a>(engine: &Arc<$engine>, object: &'a Object<'_>) -> Option<&'a Inner> {
                    let handle = object.cast_exact::<Self>().ok()?.get();
                    Arc::ptr_eq(&handle.engine, engine).then_some(&handle.buffer)
                }
            }

            #[pymethods]
            impl Buffer {
                unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ::pyo3::ffi::Py_buffer, flags: ::std::ffi::c_int) -> PyResult<()> {
                    let bytes = $crate::guard(|| Ok(<$engine as $crate::Engine>::host_bytes(&this.get().buffer)))?;
                    // SAFETY: Python passes a view to fill, and this object keeps the bytes alive.
                    unsafe { python::host::lend(this.as_any(), bytes, view, flags) }
                }

                fn __repr__(&self) -> String {
                    format!("<{}.Buffer {}>", $module, $crate::Array::spec(&self.buffer))
                }
            }

            // The contract fixes the names of these methods.
            #[allow(clippy::wrong_self_convention)]
            #[pymethods]
            impl Backend {
                #[getter]
                fn contract_version(&self) -> u32 {
                    1
                }

                #[getter]
                fn dtypes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyFrozenSet>> {
                    PyFrozenSet::new(py, python::dtypes(&*self.engine))
                }

                #[getter]
                fn binds_sizes(&self) -> bool {
                    true
                }

                fn from_numpy<'py>(&self, array: &Object<'py>) -> PyResult<Object<'py>> {
                    python::from_numpy::<Buffer>(&self.engine, array)
                }

                fn to_numpy<'py>(&self, buffer: &Object<'py>) -> PyResult<Object<'py>> {
                    python::to_numpy::<Buffer>(&self.engine, buffer)
                }

                fn accepts(&self, primitive: &str, inputs: &Object<'_>, settings: &Object<'_>) -> PyResult<bool> {
                    python::accepts(&*self.engine, primitive, inputs, settings)
                }

                fn run<'py>(&self, primitive: &str, inputs: &Object<'py>, settings: &Object<'py>) -> PyResult<Object<'py>> {
                    python::run::<Buffer>(&self.engine, primitive, inputs, settings)
                }

                fn compile(&self, graph: &Object<'_>) -> PyResult<Executable> {
                    let compiled = python::compile::<Buffer>(&self.engine, graph)?;
                    Ok(Executable { compiled, engine: self.engine.clone() })
                }

                fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
                    python::synchronize(py, &*self.engine)
                }

                fn describe<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
                    let facts = $crate::guard(|| Ok($crate::Engine::describe(&*self.engine)))?;
                    ::pyo3::types::IntoPyDict::into_py_dict(facts, py)
                }

                $($($methods)*)?
            }

            #[pymethods]
            impl BoundExecutable {
                #[pyo3(signature = (arrays, /))]
                fn run<'py>(&self, arrays: &Object<'py>) -> PyResult<Bound<'py, PyList>> {
                    let Executable { compiled, engine } = self.executable.get();
                    python::replay_arrays(&**engine, &compiled.schedule, arrays, &self.rest)
                }

                #[pyo3(signature = (arrays, /))]
                fn attempt<'py>(&self, arrays: &Object<'py>) -> PyResult<Option<Bound<'py, PyList>>> {
                    let Executable { compiled, engine } = self.executable.get();
                    python::attempt_arrays(&**engine, &compiled.schedule, arrays, &self.rest)
                }
            }

            #[pymethods]
            impl Executable {
                #[pyo3(signature = (inputs, donated, /))]
                fn run<'py>(&self, inputs: &Object<'py>, donated: &Object<'py>) -> PyResult<Bound<'py, PyList>> {
                    python::replay::<Buffer>(&self.engine, &self.compiled.schedule, inputs, donated)
                }

                #[pyo3(signature = (sizes, /))]
                fn resized(&self, sizes: &Object<'_>) -> PyResult<Option<Self>> {
                    let compiled = self.compiled.resized(&self.engine, sizes)?;
                    Ok(compiled.map(|compiled| Self { compiled, engine: self.engine.clone() }))
                }

                fn bind(this: Py<Self>, rest: &Object<'_>) -> PyResult<BoundExecutable> {
                    let rest = python::buffers::<Buffer>(&this.get().engine, rest)?;
                    Ok(BoundExecutable { executable: this, rest })
                }

                fn profile(&self, inputs: &Object<'_>) -> PyResult<Vec<python::StepTiming>> {
                    python::profile::<Buffer>(&self.engine, &self.compiled.schedule, inputs)
                }
            }
        };
    };
}
