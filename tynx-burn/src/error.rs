//! Errors that become ordinary Python exceptions, and the fence that turns panics into them.

use std::any::Any;
use std::cell::Cell;
use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use pyo3::PyErr;
use pyo3::exceptions as py;

/// The Python exception that an [`Error`] is raised as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Value,
    Type,
    Index,
    Memory,
    ZeroDivision,
    Overflow,
    NotImplemented,
    Runtime,
}

#[derive(Clone, Debug)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

pub type Result<T> = std::result::Result<T, Error>;

/// Returns an [`Error`] of the given kind, with a formatted message.
#[macro_export]
macro_rules! bail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::Error::new($crate::ErrorKind::$kind, format!($($message)+)))
    };
}

/// Calls [`bail!`] unless a condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        if !$condition {
            $crate::bail!($kind, $($message)+);
        }
    };
}

impl Error {
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub fn index(index: i64, size: usize) -> Self {
        Self::new(
            ErrorKind::Index,
            format!("index {index} is out of range for an axis of size {size}"),
        )
    }

    /// Names the operation that failed and, if `label` is not empty, the node it came from.
    #[cold]
    pub fn within(self, operation: impl Display, label: &str) -> Self {
        let message = match label {
            "" => format!("{operation}: {}", self.message),
            _ => format!("{operation} at {label}: {}", self.message),
        };
        Self { message, ..self }
    }

    fn from_panic(payload: Box<dyn Any + Send>) -> Self {
        if let Some(error) = payload.downcast_ref::<Self>() {
            return error.clone();
        }
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Self::new(ErrorKind::Runtime, format!("the backend failed: {text}"))
    }
}

impl From<Error> for PyErr {
    fn from(Error { kind, message }: Error) -> Self {
        match kind {
            ErrorKind::Value => py::PyValueError::new_err(message),
            ErrorKind::Type => py::PyTypeError::new_err(message),
            ErrorKind::Index => py::PyIndexError::new_err(message),
            ErrorKind::Memory => py::PyMemoryError::new_err(message),
            ErrorKind::ZeroDivision => py::PyZeroDivisionError::new_err(message),
            ErrorKind::Overflow => py::PyOverflowError::new_err(message),
            ErrorKind::NotImplemented => py::PyNotImplementedError::new_err(message),
            ErrorKind::Runtime => py::PyRuntimeError::new_err(message),
        }
    }
}

thread_local! {
    static GUARDED: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work`, and returns a panic in it as an error, with nothing written to stderr.
///
/// A panic whose payload is an [`Error`] comes back as that error.
#[inline]
pub fn guard<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !GUARDED.get() {
                report(info);
            }
        }));
    });
    let outer = GUARDED.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    GUARDED.set(outer);
    result.unwrap_or_else(|payload| Err(Error::from_panic(payload)))
}
