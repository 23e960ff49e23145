//! Error codes and messages, and the checks of what C passes in.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use tensorkiln_engine as engine;
use tensorkiln_runtime::{self as runtime, artifact};

/// How a call ended. After anything but `KILN_OK`, `kiln_last_error` says why.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::enum_variant_names, reason = "C has one namespace")]
pub enum KilnStatus {
    /// It succeeded.
    KilnOk = 0,
    /// An argument makes no sense.
    KilnInvalid = 1,
    /// The model is missing, damaged, or of a kind that cannot do this.
    KilnBadModel = 2,
    /// This machine lacks something that the model needs.
    KilnUnsupported = 3,
    /// Memory ran out.
    KilnOutOfMemory = 4,
    /// The GPU or its driver failed.
    KilnDeviceFailed = 5,
    /// A bug in tensorkiln.
    KilnInternal = 6,
}

use KilnStatus::*;

pub(crate) struct Failure(pub KilnStatus, pub String);

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

pub(crate) fn invalid(reason: impl ToString) -> Failure {
    Failure(KilnInvalid, reason.to_string())
}

impl From<runtime::Error> for Failure {
    fn from(error: runtime::Error) -> Self {
        let status = match error {
            runtime::Error::Unsupported(_) => KilnUnsupported,
            runtime::Error::Memory(_) => KilnOutOfMemory,
            runtime::Error::Argument(_) => KilnInvalid,
            _ => KilnDeviceFailed,
        };
        Failure(status, error.to_string())
    }
}

impl From<artifact::Error> for Failure {
    fn from(error: artifact::Error) -> Self {
        match error {
            artifact::Error::Runtime(error) => error.into(),
            artifact::Error::Unsupported(_) => Failure(KilnUnsupported, error.to_string()),
            _ => Failure(KilnBadModel, error.to_string()),
        }
    }
}

impl From<engine::Error> for Failure {
    fn from(error: engine::Error) -> Self {
        match error {
            engine::Error::Runtime(error) => error.into(),
            engine::Error::Request(_) | engine::Error::TooLong { .. } => invalid(error),
            _ => Failure(KilnBadModel, error.to_string()),
        }
    }
}

#[cfg(feature = "compiler")]
impl From<tensorkiln::Error> for Failure {
    fn from(error: tensorkiln::Error) -> Self {
        match error {
            tensorkiln::Error::Runtime(error) => error.into(),
            tensorkiln::Error::Artifact(error) => error.into(),
            tensorkiln::Error::Request(reason) => Failure(KilnUnsupported, reason),
            _ => Failure(KilnBadModel, error.to_string()),
        }
    }
}

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// Runs the body of an exported function, so that neither an error nor a panic leaves it.
pub(crate) fn guard(body: impl FnOnce() -> Result) -> KilnStatus {
    let Failure(status, message) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return KilnOk,
        Ok(Err(failure)) => failure,
        Err(_) => Failure(KilnInternal, "tensorkiln panicked: see stderr".into()),
    };
    // A thread that is ending has no message to keep.
    let _ = MESSAGE.try_with(|kept| kept.replace(c_string(&message)));
    status
}

/// `text` for C, which cannot hold its zeros.
pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\u{fffd}")).unwrap_or_default()
}

pub(crate) fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| invalid(format!("`{name}` is null")))
}

/// # Safety
/// `text` is null, or a C string that lives for `'a`.
pub(crate) unsafe fn string<'a>(text: *const c_char, name: &str) -> Result<&'a str> {
    required((!text.is_null()).then_some(()), name)?;
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(text) }.to_str();
    text.map_err(|_| invalid(format!("`{name}` is not UTF-8")))
}

/// # Safety
/// `items` is null, or points to `count` items that live for `'a`.
pub(crate) unsafe fn array<'a, T>(items: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    required((!items.is_null()).then_some(()), name)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(items, count) })
}

/// The message of the last call on this thread that failed. It is valid until the next one fails.
#[unsafe(no_mangle)]
pub extern "C" fn kiln_last_error() -> *const c_char {
    let message = MESSAGE.try_with(|message| message.borrow().as_ptr());
    message.unwrap_or(c"".as_ptr())
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn kiln_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
